"""What a recording says about itself: its events (perf_event_attr), machine and build ids.

A file has this in tables, and a pipe in records of their own.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from perfparse.abi import SAMPLE_HEAD, SAMPLE_ID, Branch, Feature, Field, Misc, Record
from perfparse.byte_reader import ByteReader, c_string
from perfparse.chunks import Chunk, Indices, Words
from perfparse.errors import PerfDataError, checked_reader
from perfparse.spe import ARM_SPE, TimeConversion

_ATTR_LAYOUT = "I4xQQQQQ8xQQQQ"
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

MAX_ATTRS = 4096
_UPDATE_NAME = 2
_HEADER_RECORDS = (
    Record.HEADER_ATTR,
    Record.HEADER_BUILD_ID,
    Record.HEADER_FEATURE,
    Record.EVENT_UPDATE,
    Record.AUXTRACE_INFO,
    Record.TIME_CONV,
)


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
        layout = struct.Struct(byte_order + _ATTR_LAYOUT)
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


@dataclass
class Header:
    """It fills up as the recording is read: names and build ids come after a file's data."""

    byte_order: str
    attrs: list[Attr] = field(default_factory=list)
    architecture: str | None = None
    build_ids: dict[str, set[bytes]] = field(default_factory=dict)
    """By path. Containers can put several files at one path."""
    time_conversion: TimeConversion | None = None
    _spe_pmu_type: int | None = None
    _attr_of_id: dict[int, int] = field(default_factory=dict)

    def add_attr(self, raw: bytes, ids: Iterable[int], name: str = "") -> None:
        """Add an event, given its perf_event_attr and the ids that its records carry."""
        if len(self.attrs) == MAX_ATTRS:
            raise PerfDataError(f"the recording has more than {MAX_ATTRS} events; record fewer")
        self._attr_of_id.update(dict.fromkeys(ids, len(self.attrs)))
        self.attrs.append(Attr.parse(raw, self.byte_order))
        self.attrs[-1].recorded_name = name

    @property
    def timed(self) -> bool:
        """Whether all records have a time. If not, only their order in the file is known."""
        return all(Field.TIME in attr.trailer_fields() for attr in self.attrs)

    def is_spe(self, attr: Attr) -> bool:
        """Whether this event is Arm's Statistical Profiling Extension."""
        return attr.type == self._spe_pmu_type or attr.recorded_name.startswith("arm_spe")

    def spe_attr_index(self) -> int | None:
        """The event that SPE data belongs to, if the recording has any."""
        return next((i for i, attr in enumerate(self.attrs) if self.is_spe(attr)), None)

    def group_by_attr(self, ids: Words) -> Iterator[tuple[int | None, Indices]]:
        """Yield each attr's index, or None if unknown, with the positions of its ids."""
        distinct, inverse = np.unique(ids, return_inverse=True)
        # Records that perf makes up have id 0.
        owners = [self._attr_of_id.get(each, -1 if each else 0) for each in distinct.tolist()]
        owner_of_row = np.array(owners, dtype=np.intp)[inverse]
        for owner in sorted(set(owners)):
            yield (None if owner < 0 else owner), np.flatnonzero(owner_of_row == owner)

    def absorb(self, chunk: Chunk) -> None:
        """Take in those of a chunk's records that describe the recording."""
        for record in chunk.records(chunk.rows_of(*_HEADER_RECORDS)):
            reader = checked_reader(record, self.byte_order, "a header record")
            match reader.unpack("I4x")[0]:
                case Record.HEADER_ATTR:
                    (size,) = reader.unpack("4xI")
                    reader.take((size or 64) - 8)
                    raw = record[8 : len(record) - reader.remaining]
                    self.add_attr(raw, reader.words(reader.remaining // 8))
                case Record.HEADER_BUILD_ID:
                    self.add_feature(Feature.BUILD_ID, record)
                case Record.HEADER_FEATURE:
                    self.add_feature(reader.unpack("Q")[0], record[16:])
                case Record.EVENT_UPDATE:
                    kind, event_id = reader.unpack("QQ")
                    if kind == _UPDATE_NAME and event_id in self._attr_of_id:
                        self.attrs[self._attr_of_id[event_id]].recorded_name = c_string(record[24:])
                case Record.AUXTRACE_INFO:
                    self._read_trace_info(reader)
                case Record.TIME_CONV:
                    self.time_conversion = TimeConversion.parse(reader)

    def add_feature(self, feature: int, section: bytes) -> None:
        """Take in one feature section; most are of no use here."""
        reader = checked_reader(section, self.byte_order, f"feature section {feature}")
        match feature:
            case Feature.BUILD_ID:
                while reader.remaining:
                    self._read_build_id(reader)
            case Feature.ARCH:
                self.architecture = c_string(reader.sized())
            case Feature.EVENT_DESC:
                count, attr_size = reader.unpack("II")
                for attr in self.attrs[:count]:
                    reader.take(attr_size)
                    (id_count,) = reader.unpack("I")
                    attr.recorded_name = c_string(reader.sized())
                    reader.take(8 * id_count)

    def _read_build_id(self, reader: ByteReader[bytes]) -> None:
        misc, size, padded, length = reader.unpack("4xHH4x20sB3x")
        path = c_string(reader.take(size - 36))
        build_id = padded[:length] if misc & Misc.BUILD_ID_SIZE else padded
        if any(build_id) and misc & Misc.CPUMODE_MASK < Misc.GUEST_KERNEL:
            self.build_ids.setdefault(path, set()).add(build_id)

    def _read_trace_info(self, reader: ByteReader[bytes]) -> None:
        (kind,) = reader.unpack("I4x")
        if kind == ARM_SPE:
            # The first form has two words; later ones open with a version and a length.
            self._spe_pmu_type = reader.unpack("Q" if reader.remaining <= 16 else "16xQ")[0]
