"""One program gives one profile, however it is recorded and however the recording is stored."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import open_program
from tests.end_to_end.judges import overlap
from tests.end_to_end.workshop import (
    LOAD_ADDRESS,
    add_stacks,
    build,
    command,
    map_binary,
    simulate,
    stacks_of,
    without_build_ids,
)
from tests.support import perfdata as pd
from tests.support.tools import AUTOFDO, corpus, run
from tests.support.truth import Sampled, Truth

ROUNDS = (40_000, 40_000)
TIMER = "-e cpu-clock:u -c 100000"

ENCODINGS = {
    "pipe": lambda image: image.pipe(),
    "zstd": lambda image: image.compressed().file(),
    "zstd2 in a pipe": lambda image: image.compressed(kind=83).pipe(),
    "32-bit writer": lambda image: image.file(long_bits=32),
    "unfinished": lambda image: image.file(finished=False),
    "newer perf": lambda image: image.from_the_future().file(),
    "no rounds": lambda image: image.without_rounds().file(),
}


def written(shop, writer):
    return shop.save(writer.image().file())


def replayed(shop, *attrs, samples=None, **options):
    """A writer with the plain build mapped, and the stacks that were simulated for it."""
    plain, writer = shop.recorded(), pd.Writer(*attrs, **options)
    map_binary(writer, plain.binary)
    return writer, stacks_of(plain)[:samples]


def profile_of(shop, writer, *arguments):
    return shop.convert(written(shop, writer), "-b", shop.recorded().binary, *arguments)


@pytest.fixture
def reference(shop):
    writer, stacks = replayed(shop, pd.LBR)
    add_stacks(writer, stacks)
    return profile_of(shop, writer)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(shop, encoding):
    plain = shop.recorded()
    recording = shop.save(ENCODINGS[encoding](pd.Image.read(plain.recording)))
    assert shop.convert(recording, "-b", plain.binary).data == shop.profile(plain).data


def test_directory_and_missing_build_ids(shop):
    plain = shop.recorded()
    folder = without_build_ids(plain.recording).directory(shop.folder / "threads")
    assert shop.convert(folder, "-b", plain.binary).data == shop.profile(plain).data


def test_standard_input_and_output(shop):
    plain = shop.recorded()
    convert = *AUTOFDO, "offline", "-", "-b", plain.binary
    piped = pd.Image.read(plain.recording).pipe()
    done = subprocess.run([*convert, "-o", "/dev/stdout"], input=piped, capture_output=True)
    assert (done.returncode, done.stdout) == (0, shop.profile(plain).path.read_bytes())


def test_big_endian_writer(shop, reference):
    writer, stacks = replayed(shop, pd.LBR, order=">")
    add_stacks(writer, stacks)
    assert profile_of(shop, writer).data == reference.data


def test_hybrid_cores_add_up(shop, reference):
    fields = pd.LBR.fields | pd.IDENTIFIER
    cores = [
        replace(pd.LBR, name=f"{pmu}/br_inst_retired.near_taken/u", type=kind, fields=fields)
        for pmu, kind in [("cpu_core", 4), ("cpu_atom", 8)]
    ]
    writer, stacks = replayed(shop, *cores)
    add_stacks(writer, stacks[::2])
    add_stacks(writer, stacks[1::2], event=1)
    assert overlap(profile_of(shop, writer).counts, reference.counts) > 0.9999


def test_fork_exec_pid_reuse_and_remapping(shop, reference):
    binary = shop.recorded().binary
    writer, stacks = replayed(shop, pd.LBR)
    writer.fork(2, 1)
    add_stacks(writer, stacks[::3], pid=2)
    writer.comm(2, "other")
    writer.mmap(2, LOAD_ADDRESS, 1 << 20, "/other")
    add_stacks(writer, stacks[:100], pid=2)
    writer.exit(2)
    writer.fork(2, 1)
    add_stacks(writer, stacks[1::3], pid=2)
    writer.mmap(1, LOAD_ADDRESS, 1 << 20, "/other")
    add_stacks(writer, stacks[:100])
    map_binary(writer, binary, path=f"{binary} (deleted)")
    add_stacks(writer, stacks[2::3])
    assert overlap(profile_of(shop, writer).counts, reference.counts) > 0.9999


@pytest.mark.parametrize(
    "entry", [(0, 0), (0xFFFF_FFFF_8100_0000, 0xFFFF_FFFF_8100_0040), (0, LOAD_ADDRESS + 0x1001)]
)
def test_odd_entries_in_stacks(shop, reference, entry):
    writer, stacks = replayed(shop, pd.LBR)
    for number, stack in enumerate(stacks):
        entries = [(source + LOAD_ADDRESS, target + LOAD_ADDRESS) for source, target in stack]
        entries.insert(number % 32, entry)
        entries.insert(number % 7, (*entries[5], 0, 1))  # on a wrong path
        writer.sample(1, stack[0][1] + LOAD_ADDRESS, entries)
    assert overlap(profile_of(shop, writer).counts, reference.counts) >= 0.99


def test_frequency_mode_weighs_two_phases_as_a_fixed_period_does(shop, reference, record_property):
    writer, stacks = replayed(shop, replace(pd.LBR, freq=True))
    half = len(stacks) // 2
    add_stacks(writer, stacks[:half], period=1000)
    add_stacks(writer, stacks[half::4], period=4000)
    varied = profile_of(shop, writer)
    record_property("overlap", overlap(varied.counts, reference.counts))
    assert overlap(varied.counts, reference.counts) >= 0.97


def test_the_most_telling_event_is_used_unless_one_is_named(shop, reference):
    faults = pd.Attr("page-faults:u", config=2)
    attrs = [replace(a, fields=a.fields | pd.IDENTIFIER) for a in (faults, pd.TIMER, pd.LBR)]
    writer, stacks = replayed(shop, *attrs)
    add_stacks(writer, stacks, event=2)
    add_stacks(writer, stacks[:300], event=1)
    add_stacks(writer, stacks[-300:] * 10, event=0)
    best = profile_of(shop, writer)
    assert best.data == reference.data
    assert f"used {pd.LBR.name}, not cpu-clock:u or page-faults:u; --event chooses" in best.said

    alone, _ = replayed(shop, pd.TIMER)
    add_stacks(alone, stacks[:300])
    assert profile_of(shop, writer, "--event", "cpu-clock").data == profile_of(shop, alone).data
    assert "may not show how often" in profile_of(shop, writer, "--event", "page-faults:u").said
    said = shop.refusal(written(shop, writer), "-b", shop.recorded().binary, "--event", "cycles")
    assert "choose one of: br_inst_retired.near_taken:u, cpu-clock:u, page-faults:u" in said


@pytest.mark.parametrize("branches", [pd.ANY_CALL, pd.ANY_CALL | pd.CALL_STACK])
def test_stacks_of_calls_give_no_ranges(shop, branches):
    """Taken for a history, the gaps between these calls would be counted as code that ran."""
    program = open_program(shop.recorded().binary)
    code = Disassembler(program).decode(program.functions.index_at(program.functions.starts))
    calls = set(code.address[code.are(Kind.CALL, Kind.INDIRECT_CALL)].tolist())
    cycles = replace(pd.TIMER, name="cycles:u", type=0)
    filtered, stacks = replayed(shop, replace(cycles, fields=pd.LBR.fields, branches=branches))
    plain, _ = replayed(shop, cycles)
    for stack in stacks:
        entries = [(s + LOAD_ADDRESS, t + LOAD_ADDRESS) for s, t in stack if s in calls]
        for writer in (filtered, plain):
            writer.sample(1, stack[0][1] + LOAD_ADDRESS, entries)
    assert overlap(profile_of(shop, filtered).counts, profile_of(shop, plain).counts) >= 0.95


def test_several_recordings_make_one_profile(shop, reference):
    recordings = []
    for part in (slice(500), slice(500, None)):
        writer, stacks = replayed(shop, pd.LBR)
        add_stacks(writer, stacks[part])
        recordings.append(written(shop, writer))
    combined = shop.convert(*recordings, "-b", shop.recorded().binary)
    assert overlap(combined.counts, reference.counts) > 0.9999
    assert combined.counts.total() == pytest.approx(reference.counts.total(), rel=1e-4)


@pytest.mark.parametrize("with_id", [True, False])
def test_vmlinux_with_kaslr(shop, with_id):
    """A small program linked where the kernel lies, and a recording written for it."""
    text, shift = 0xFFFF_FFFF_8100_0000, 0x1A00_0000
    flags = "-mcmodel=kernel", "-fno-pie", "-static", "-nostdlib", "-Wl,-e,main,--defsym=_text=main"
    vmlinux = build(shop.folder / "vmlinux", *flags, f"-Wl,-Ttext={text:#x}")
    program = open_program(vmlinux)
    anchor, hot = (program.symbol_address(name) % 2**64 for name in ("_text", "never_called"))
    writer = pd.Writer()
    writer.mmap(-1, anchor + shift, 0x10000, "[kernel.kallsyms]_text", anchor + shift, inode=(0, 0))
    writer.build_ids += [("[kernel.kallsyms]", program.code.build_id)] * with_id
    code = Disassembler(program).decode(program.functions.index_at([hot - 2**64]))
    for address in code.address.tolist() * 20:
        writer.sample(1, address % 2**64 + shift, misc=1)
    assert shop.convert(written(shop, writer), "-b", vmlinux).names - {"clamp"} == {"never_called"}


@pytest.mark.parametrize(
    ("options", "least"), [("brbe", 0.97), ("spe", 0.9), ("spe --branch-filter", 0.9)]
)
def test_aarch64_against_exact_counts(shop, options, least, record_property):
    binary, truth = build(shop.folder / "app", cc="aarch64"), shop.folder / "truth.tsv"
    recording = simulate(binary, "--pmu", *options.split(), "--truth", truth)
    found = Sampled.recorded(binary, recording).overlap(Truth.read(truth))
    record_property("overlap", found)
    assert found >= least

    profile = shop.convert(recording, "-b", binary)
    assert profile.entries("step") == pytest.approx(124_000, rel=0.1)
    assert (
        shop.convert(shop.save(without_build_ids(recording).file()), "-b", binary).data
        == profile.data
    )


def plain_recording(shop, recording, binary):
    """The samples that perf itself finds in the binary, written again in the plainest form."""
    fields = "-F", "event,period,ip,sym,symoff,dso"
    script = run(
        "perf", "script", "-f", "-G", *fields, "--show-mmap-events", "-i", recording
    ).stdout
    start, offset = re.search(
        rf"\[(\w+)\(\w+\) @ (\w+) .*r-xp {re.escape(str(binary))}", script
    ).groups()
    writer = pd.Writer()
    map_binary(writer, binary)
    for period, ip in re.findall(
        rf"(\d+) +cpu-clock\S* +(\w+) .*\({re.escape(str(binary))}\)", script
    ):
        address = int(ip, 16) - int(start, 16) + int(offset, 16)
        writer.sample(1, LOAD_ADDRESS + address, period=int(period))
    return written(shop, writer)


@pytest.mark.parametrize(
    "options",
    [
        "-e cpu-clock:u -F 10000",
        f"{TIMER} -z",
        f"{TIMER} --threads",
        f"{TIMER} -B",
        f"{TIMER} --buildid-mmap",
        f"{TIMER} -g",
        f"{TIMER} --call-graph dwarf,64",
        f"{TIMER} -e page-faults/call-graph=fp/u",
        "-e {cpu-clock,page-faults}:uS -c 100000",
    ],
)
def test_modes_of_perf_record(shop, options, record_property):
    binary = shop.recorded().binary
    recording = shop.perf(binary, *ROUNDS, options=options)
    ours = shop.convert(recording, "-b", binary)
    plain = shop.convert(plain_recording(shop, recording, binary), "-b", binary)
    assert {"sort_many", "interpret", "step"} <= ours.measured.names
    record_property("overlap", overlap(ours.counts, plain.counts))
    assert overlap(ours.counts, plain.counts) >= 0.95


def test_a_pipe_from_perf_of_a_program_that_is_then_moved(shop):
    binary = shutil.copy(shop.recorded().binary, shop.folder / "app")
    record = *shop.perf_record(), *TIMER.split(), "-o", "-", binary, *map(str, ROUNDS)
    recording = shop.save(subprocess.run(record, capture_output=True, check=True).stdout)
    before = shop.convert(recording, "-b", binary)
    assert {"sort_many", "interpret", "step"} <= before.measured.names
    assert shop.convert(recording, "-b", binary.rename(shop.folder / "moved")).data == before.data


def test_inspect_agrees_with_perf_on_the_public_recordings():
    entries = json.loads(corpus("manifest.json").read_text())["files"]
    recordings = [entry for entry in entries if entry["kind"] == "recording"]
    assert len(recordings) == 29
    for entry in recordings:
        status, printed, said = command("inspect", corpus(entry["file"]), "--json")
        values = entry["expected"] or entry["expected_after_conversion"]
        expected = {key: value for key, value in values.items() if value is not None}
        assert (status, said) == (0, "")
        assert {key: json.loads(printed)[key] for key in expected} == expected, entry["file"]


def test_real_lbr_of_a_binary_without_a_build_id(shop):
    profile = shop.convert(corpus("test.lbr"), "-b", corpus("test.binary"))
    assert max(profile.functions.items(), key=lambda item: item[1].total)[0].name == "longest_match"
