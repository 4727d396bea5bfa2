"""perf_event_attr: what was sampled, and how its records are laid out."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from perfparse.abi import SAMPLE_HEAD, SAMPLE_ID, Branch, Field

_LAYOUT = "I4xQQQQQ8xQQQQ"
_FREQ_BIT, _SAMPLE_ID_ALL_BIT = 10, 18
_TYPE_SOFTWARE, _DUMMY = 1, 9
_BRANCH_FILTERS = sum(Branch) & ~(Branch.ANY | Branch.HW_INDEX)

_GENERIC_NAMES = {
    (0, 0): "cycles",
    (0, 1): "instructions",
    (0, 4): "branches",
    (0, 9): "ref-cycles",
    (1, 0): "cpu-clock",
    (1, 1): "task-clock",
    (1, 9): "dummy",
}


def bit_field_shift(first_bit: int, width: int, byte_order: str) -> int:
    """Where a C bit-field lies in its u64: big-endian compilers fill the word from the top."""
    return first_bit if byte_order == "<" else 64 - first_bit - width


@dataclass
class Attr:
    """One event of a recording."""

    type: int
    config: int
    sample_period: int
    """The frequency instead, if `freq` is set."""
    sample_type: int
    read_format: int
    freq: bool
    sample_id_all: bool
    config1: int
    config2: int
    branch_sample_type: int
    sample_regs_user: int
    recorded_name: str = ""

    @classmethod
    def parse(cls, raw: bytes, byte_order: str) -> Self:
        """Read an attr of any size: it has grown with the kernel, and zero means unused."""
        layout = struct.Struct(byte_order + _LAYOUT)
        values = layout.unpack_from(raw.ljust(layout.size, b"\0"))
        kind, config, period, sample_type, read_format, flags, *later = values
        freq, sample_id_all = (
            bool(flags >> bit_field_shift(bit, 1, byte_order) & 1)
            for bit in (_FREQ_BIT, _SAMPLE_ID_ALL_BIT)
        )
        return cls(kind, config, period, sample_type, read_format, freq, sample_id_all, *later)

    @property
    def generic_name(self) -> str | None:
        """perf's name for the event, if it is one that needs no knowledge of the CPU."""
        # On hybrid CPUs the top half of config holds the PMU.
        return _GENERIC_NAMES.get((self.type, self.config & 0xFFFF_FFFF))

    @property
    def name(self) -> str:
        """The name in the recording, else one made from the event's numbers."""
        return self.recorded_name or self.generic_name or f"{self.type}/config={self.config:#x}/"

    @property
    def is_dummy(self) -> bool:
        """Whether the event only exists to carry mapping and task records."""
        return (self.type, self.config) == (_TYPE_SOFTWARE, _DUMMY)

    @property
    def has_branch_history(self) -> bool:
        """Whether its stacks hold every taken branch, so that code ran straight between them."""
        wanted = self.branch_sample_type
        # Stacks that perf inject makes from a trace ask for no type of branch at all.
        unfiltered = wanted & Branch.ANY or not wanted & _BRANCH_FILTERS
        return bool(
            self.sample_type & Field.BRANCH_STACK and unfiltered and not wanted & Branch.CALL_STACK
        )

    def head_fields(self) -> Sequence[Field]:
        """The one-word fields at the start of its samples."""
        return [field for field in SAMPLE_HEAD if self.sample_type & field]

    def trailer_fields(self) -> Sequence[Field]:
        """The one-word fields at the end of its other records."""
        return [field for field in SAMPLE_ID if self.sample_id_all and self.sample_type & field]
