"""Cut and mutated recordings give a result or our own error, and nothing else."""

import io
from contextlib import suppress
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from autofdo_py.samples.perf_data import RecordingError, count_recording
from perfparse import PerfDataError, summarize
from tests.support import perfdata as pd


def originals():
    common = pd.BASIC | pd.IDENTIFIER
    dump = pd.READ | pd.CALLCHAIN | pd.RAW | pd.REGS_USER | pd.STACK_USER
    for order in "<>":
        writer = pd.Writer(
            replace(pd.LBR, fields=common | pd.BRANCH_STACK, branches=pd.ANY | pd.HW_INDEX),
            replace(pd.TIMER, fields=common | dump, read_format=0b1100, registers=3),
            pd.SPE,
            order=order,
        )
        writer.build_ids.append(("/app", b"id"))
        writer.start_spe()
        writer.mmap(-1, 1 << 63, 0x1000, "[kernel.kallsyms]_text", 1 << 63)
        writer.comm(1, "app")
        writer.mmap(1, 0x1000, 0x1000, "/app")
        writer.fork(2, 1)
        writer.side_band(14, b"", 2, event=2)
        for event in (0, 1):
            stack = [(0x1020, 0x1000), (0x1030, 0x1010)]
            writer.sample(2, 0x1000, stack, event=event, chain=[1], user=0x1040)
        writer.aux(pd.spe_record(0x1000, target=0x1010, time=5000))
        writer.side_band(2, bytes(16), 1)
        writer.exit(2)
        writer.round()
        yield from (
            writer.image().file(),
            writer.image().pipe(),
            writer.image().compressed().file(),
        )


ORIGINALS = list(originals())
PATCHES = st.sampled_from([bytes(8), b"\xff" * 8, b"\xff\xff", b"\x80"]) | st.binary(
    min_size=1, max_size=4
)


@settings(max_examples=400)
@given(st.sampled_from(ORIGINALS), st.randoms(use_true_random=False), st.lists(PATCHES, max_size=4))
def test_damage(original, rng, patches):
    data = bytearray(original)
    for patch in patches:
        at = rng.randrange(8, len(data)) // len(patch) * len(patch)
        data[at : at + len(patch)] = patch
    if rng.random() < 0.3:
        del data[rng.randrange(len(data)) :]
    with suppress(PerfDataError):
        assert summarize(io.BytesIO(data)).branch_entries * 24 <= len(original) * 10
    with suppress(RecordingError):
        for counts in count_recording(io.BytesIO(data)).modules.values():
            for table in (counts.ranges, counts.branches, counts.addresses, counts.callers):
                assert (table["weight"] >= 0).all()
            assert (counts.ranges.keys[:, 1] - counts.ranges.keys[:, 0] < 2**31).all()
