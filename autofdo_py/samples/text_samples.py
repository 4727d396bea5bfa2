"""create_gcov's text samples: three lists of counted file offsets, each after its length."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.identity import identity_of
from autofdo_py.samples.counts import (
    WEIGHT_SCALE,
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
    SampleKind,
    Unit,
)
from autofdo_py.samples.perf_data import RecordingError

_OFFSET, _COUNT = r"(?:0x)?([0-9a-f]{1,16})", r":(\d{1,16})"
_LISTS = {
    "FROM-TO:COUNT": f"{_OFFSET}-{_OFFSET}{_COUNT}",
    "ADDRESS:COUNT": f"{_OFFSET}{_COUNT}",
    "FROM->TO:COUNT": f"{_OFFSET}->{_OFFSET}{_COUNT}",
}

_Lines = Iterator[tuple[int, str]]


def read_text_samples(path: str, binary: str, prefer_ranges: bool = True) -> RecordingCounts:
    """The file does not say which binary it is of, so the caller does."""
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            lines = ((n, text) for n, line in enumerate(file, 1) if (text := line.strip()))
            ranges, addresses, branches = (_read_list(lines, form) for form in _LISTS)
            for number, _ in lines:
                raise ValueError(f"line {number} follows the last list; check that list's length")
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise RecordingError(f"{path} is not a file of text samples: {error}") from error
    if len(ranges) and (prefer_ranges or not len(addresses)):
        kind = SampleKind.BRANCH_STACK
        counts = AddressCounts(int(ranges["samples"].sum()), ranges=ranges, branches=branches)
    else:
        kind = SampleKind.IP
        counts = AddressCounts(int(addresses["samples"].sum()), addresses=addresses)
    event = Event("text", kind, Unit.OTHER)
    module = Module(os.path.realpath(binary), ElfFile(binary).build_id or identity_of(binary))
    modules = {(module, event): counts} if counts.samples else {}
    return RecordingCounts(modules, Counter({event: counts.samples}))


def _read_list(lines: _Lines, form: str) -> CountTable:
    pattern = re.compile(_LISTS[form], re.IGNORECASE)
    number, length = next(lines, (0, ""))
    if not re.fullmatch(r"\d{1,12}", length):
        where = f"line {number} is not" if number else "it ends before"
        raise ValueError(f"{where} the length of its {form} list")
    rows = []
    for number, line in islice(lines, int(length)):
        if not (found := pattern.fullmatch(line)):
            raise ValueError(f"line {number} is not {form}")
        *offsets, count = found.groups()
        rows.append([*(int(offset, 16) for offset in offsets), int(count)])
    if len(rows) < int(length):
        raise ValueError(f"it ends after {len(rows)} of {length} {form} lines")
    table = np.array([row for row in rows if row[-1]], np.uint64).reshape(-1, pattern.groups)
    return CountTable(
        table[:, :-1], {"samples": table[:, -1], "weight": table[:, -1] * WEIGHT_SCALE}
    )
