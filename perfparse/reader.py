"""The perf.data container: file mode, pipe mode and the directory of `--threads`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from perfparse.abi import Feature
from perfparse.byte_reader import ByteReader
from perfparse.chunks import Chunk
from perfparse.errors import PerfDataError, checked_reader, damaged
from perfparse.header import MAX_ATTRS, Header
from perfparse.ordering import merge_by_time
from perfparse.streams import CHUNK_BYTES, MAX_SECTION_BYTES, InputFile, RecordStream

PathOrStream = str | os.PathLike[str] | BinaryIO

_BYTE_ORDERS = {b"PERFILE2": "<", b"2ELIFREP": ">"}
_OTHER_FORMATS = {
    b"\x7fELF": "an ELF file, not a perf recording; are the recording and the binary swapped?",
    b"PERFFILE": "in the format of perf before Linux 3.4; record it with a newer perf",
    b"adcg": "a GCC profile, not a perf recording",
    b"\x1f\x8b": "compressed with gzip; decompress it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it first",
    b"\xfd7zXZ": "compressed with xz; decompress it first",
}
_PIPE_HEADER_SIZE, _FILE_HEADER_SIZE = 16, 104
_MIN_ATTR_ENTRY_SIZE, _MAX_ATTR_ENTRY_SIZE = 64 + 16, 4096 + 16
_MIN_LANE_BYTES = 16 << 10

CUT_SHORT = "the recording is cut short; its whole records were used"
UNFINISHED = (
    "perf did not finish the recording, so it has no table of build ids; "
    "its whole records were used"
)


class Recording:
    """An open recording, which can be read once."""

    def __init__(self, stream: BinaryIO, path: Path | None, resources: ExitStack) -> None:
        self._files = [InputFile(stream)]
        self._main = self._files[0]
        self._features: list[int] = []
        self._features_offset = 0
        self.warnings: list[str] = []
        """What was wrong without being fatal; complete once the chunks have been read."""
        self.header = Header(_byte_order(self._main.section(0, 8)))
        self._read_file_header()
        if Feature.DIR_FORMAT in self._features:
            if path is None:
                raise PerfDataError("this is one file of a --threads recording; give its directory")
            for part in _thread_files(path.parent):
                self._files.append(InputFile(resources.enter_context(part.open("rb"))))
                self._files[-1].start_stream(0, None)

    @property
    def bytes_read(self) -> int:
        """How much of the data has been read so far."""
        return sum(file.bytes_streamed for file in self._files)

    def chunks(self) -> Iterator[Chunk]:
        """Yield all records, and complete the header on the way."""
        order = self.header.byte_order
        lane_bytes = max(2 * CHUNK_BYTES // len(self._files), _MIN_LANE_BYTES)
        main = RecordStream(self._main.read_into, order, CHUNK_BYTES)
        lanes = [RecordStream(each.read_into, order, lane_bytes) for each in self._files[1:]]
        for chunk in main:
            self.header.absorb(chunk)
            yield chunk
        yield from merge_by_time(lanes, self.header, lane_bytes, CHUNK_BYTES)
        cut_short = self._main.ended_early or not self._read_features()
        if not self.warnings and (cut_short or any(each.cut_short for each in [main, *lanes])):
            self.warnings.append(CUT_SHORT)

    def _section(self, offset: int, size: int, what: str) -> ByteReader[bytes]:
        return checked_reader(self._main.section(offset, size), self.header.byte_order, what)

    def _read_file_header(self) -> None:
        (size,) = self._section(8, 8, "its header").unpack("Q")
        if size == _PIPE_HEADER_SIZE:
            self._main.start_stream(size, None)
            return
        if size < _FILE_HEADER_SIZE:
            raise damaged(f"its header has a size of {size}")
        reader = self._section(16, _FILE_HEADER_SIZE - 16, "its header")
        entry_size, attrs_offset, attrs_size, data_offset, data_size = reader.unpack("5Q16x")
        self._features = _feature_bits(reader.take(32), self.header.byte_order)
        self._read_attrs(attrs_offset, attrs_size, entry_size)
        # perf fills in the size of the data when it ends, and only then writes the features.
        self._main.start_stream(data_offset, data_size or None)
        self._features_offset = data_offset + data_size
        if not data_size:
            self.warnings.append(UNFINISHED)

    def _read_attrs(self, offset: int, size: int, entry_size: int) -> None:
        if not _MIN_ATTR_ENTRY_SIZE <= entry_size <= _MAX_ATTR_ENTRY_SIZE:
            raise damaged(f"its events have a size of {entry_size}")
        count = min(size // entry_size, MAX_ATTRS + 1)
        table = self._section(offset, count * entry_size, "its table of events")
        id_bytes = 0
        for _ in range(count):
            raw = table.take(entry_size - 16)
            ids_offset, ids_size = table.unpack("QQ")
            if (id_bytes := id_bytes + ids_size) > MAX_SECTION_BYTES // 16:
                raise damaged(f"its events claim {id_bytes // 8} ids")
            ids = self._section(ids_offset, ids_size, "its table of ids").words(ids_size // 8)
            self.header.add_attr(raw, ids)

    def _read_features(self) -> bool:
        """Read the sections after the data, and tell whether they were all there."""
        if UNFINISHED in self.warnings or not self._features:
            return True
        table = self._section(self._features_offset, 16 * len(self._features), "its feature table")
        if table.remaining < 16 * len(self._features):
            return False
        for feature in self._features:
            offset, size = table.unpack("QQ")
            if feature in (Feature.BUILD_ID, Feature.ARCH, Feature.EVENT_DESC):
                section = self._main.section(offset, size)
                if len(section) < size:
                    return False
                self.header.add_feature(feature, section)
        return True


@contextmanager
def open_recording(source: PathOrStream) -> Iterator[Recording]:
    """Open a file, the directory of `perf record --threads`, or a stream that need not seek."""
    with ExitStack() as resources:
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            if path.is_dir():
                path /= "data"
                if not path.exists():
                    raise PerfDataError("it is a directory, and not one that perf record wrote")
            yield Recording(resources.enter_context(path.open("rb")), path, resources)
        else:
            yield Recording(source, None, resources)


def recording_size(path: str | os.PathLike[str]) -> int:
    """The bytes in a recording's file or directory; 0 for a pipe."""
    path = Path(path)
    files = [path / "data", *_thread_files(path)] if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def _thread_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("data.*") if path.suffix[1:].isdigit())


def _byte_order(magic: bytes) -> str:
    if magic in _BYTE_ORDERS:
        return _BYTE_ORDERS[magic]
    if not magic:
        raise PerfDataError("it is empty; did perf record fail?")
    for start, description in _OTHER_FORMATS.items():
        if magic.startswith(start):
            raise PerfDataError(f"it is {description}")
    raise PerfDataError("it is not a perf recording; make one with perf record")


def _feature_bits(bitmap: bytes, byte_order: str) -> list[int]:
    """The bitmap is made of the writer's longs, whose size shows in HOSTNAME, always set."""

    def bits(long_size: int) -> list[int]:
        longs = [bitmap[at : at + long_size] for at in range(0, len(bitmap), long_size)]
        value = int.from_bytes(b"".join(each[::-1] for each in longs), "little")
        return [bit for bit in range(8 * len(bitmap)) if value >> bit & 1]

    if byte_order == "<":
        return bits(1)
    return bits(4) if Feature.HOSTNAME in bits(4) else bits(8)
