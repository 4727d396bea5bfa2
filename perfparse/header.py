"""What a recording says about itself, whether in a file's tables or in a pipe's records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from perfparse.abi import Feature, Field, Misc, Record
from perfparse.attrs import Attr
from perfparse.auxtrace import ARM_SPE, TimeConversion
from perfparse.byte_reader import ByteReader, c_string
from perfparse.chunks import Chunk, Indices, Words
from perfparse.errors import PerfDataError, checked_reader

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
