"""Writing perf.data for tests: `Writer` makes records, and `Image` stores them in every form.

Nothing here is shared with the reader, so that the two cannot agree on a mistake by construction.
"""

import os
import struct
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

IP, TID, TIME, ADDR, READ, CALLCHAIN, ID, CPU, PERIOD, STREAM_ID = (1 << n for n in range(10))
RAW, BRANCH_STACK, REGS_USER, STACK_USER, IDENTIFIER = (1 << n for n in (10, 11, 12, 13, 16))
BASIC = IP | TID | TIME | PERIOD
ANY, ANY_CALL, CALL_STACK, HW_INDEX = 1 << 3, 1 << 4, 1 << 11, 1 << 17
ROUND, AUXTRACE = 68, 71
SPE_TYPE = 9


@dataclass(frozen=True)
class Attr:
    name: str = "cpu-clock:u"
    type: int = 1
    config: int = 0
    period: int = 1000
    freq: bool = False
    fields: int = BASIC
    branches: int = 0
    read_format: int = 0
    registers: int = 0
    sample_id_all: bool = True


TIMER = Attr()
LBR = Attr("br_inst_retired.near_taken:u", 4, 0x20C4, fields=BASIC | BRANCH_STACK, branches=ANY)
SPE = Attr("arm_spe_0//u", SPE_TYPE, 1, 4096, fields=IP | TID | TIME | CPU | IDENTIFIER)


def pack(order, layout, *values):
    return struct.pack(order + layout, *values)


def record(order, kind, body=b"", misc=0):
    return pack(order, "IHH", kind, misc, 8 + len(body)) + body


def text(name):
    raw = os.fsencode(name)
    return raw.ljust(len(raw) + 8 & ~7, b"\0")


def spe_record(
    pc, *, target=None, taken=True, retired=True, mispredicted=False, time=None, tid=None
):
    """One operation; a branch if it has a target."""
    events = retired << 1 | (not taken) << 6 | mispredicted << 7
    packets = b"\xb0" + pack("<", "Q", pc | 1 << 63) + b"\x52" + pack("<", "H", events)
    if tid is not None:
        packets += b"\x64" + pack("<", "I", tid)
    packets += b"\x48\x00" if target is None else b"\x4a\x01\xb1" + pack("<", "Q", target | 1 << 63)
    return packets + (b"\x01" if time is None else b"\x71" + pack("<", "Q", time))


class Writer:
    """Appends records. Unless a time is given, each is later than the one before."""

    def __init__(self, *attrs, order="<", architecture="x86_64"):
        self.attrs = attrs or (TIMER,)
        self.order = order
        self.architecture = architecture
        self.records = []
        self.build_ids = []
        self.now = 1000

    def _pack(self, layout, *values):
        return pack(self.order, layout, *values)

    def _bits(self, first, width, value):
        return value << (first if self.order == "<" else 64 - first - width)

    def add(self, kind, body=b"", misc=0):
        self.records.append(record(self.order, kind, body, misc))

    def _words(self, wanted, event, pid, *, tid=None, time=None, cpu=0, ip=0, period=None):
        attr = self.attrs[event]
        self.now += 10
        values = {
            IP: self._pack("Q", ip),
            TID: self._pack("ii", pid, pid if tid is None else tid),
            TIME: self._pack("Q", self.now if time is None else time),
            ADDR: self._pack("Q", 0xADD),
            CPU: self._pack("II", cpu, 0),
            PERIOD: self._pack("Q", attr.period if period is None else period),
        }
        event_id = self._pack("Q", 100 + event)
        return b"".join(values.get(each, event_id) for each in wanted if attr.fields & each)

    def side_band(self, kind, body, pid, misc=0, event=0, **where):
        trailer = self._words([TID, TIME, ID, STREAM_ID, CPU, IDENTIFIER], event, pid, **where)
        self.add(kind, body + trailer * self.attrs[event].sample_id_all, misc)

    def mmap(self, pid, start, length, name, offset=0, *, inode=(7, 1), build_id=None, **where):
        """MMAP2. `inode` is a number and a generation; `prot=3` makes it data."""
        prot = where.pop("prot", 5)
        identity = self._pack("IIQQ", 8, 1, *inode)
        if build_id:
            identity = self._pack("B3x20s", len(build_id), build_id)
        body = self._pack("iiQQQ", pid, pid, start, length, offset) + identity
        misc = (1 if pid < 0 else 2) | bool(build_id) << 14 | (not prot & 4) << 13
        self.side_band(10, body + self._pack("II", prot, 2) + text(name), pid, misc, **where)

    def comm(self, pid, name, *, is_exec=True, tid=None, **where):
        body = self._pack("II", pid, tid or pid) + text(name)
        self.side_band(3, body, pid, is_exec << 13, tid=tid, **where)

    def fork(self, pid, parent, *, tid=None, made_up=False, **where):
        body = self._pack("IIIIQ", pid, parent, tid or pid, parent, self.now)
        self.side_band(7, body, parent, made_up << 13, **where)

    def exit(self, pid, *, tid=None, **where):
        self.side_band(4, self._pack("IIIIQ", pid, 1, tid or pid, 1, self.now), pid, **where)

    def round(self):
        self.add(ROUND)

    def sample(self, pid, ip, stack=(), *, event=0, misc=2, chain=(), user=None, **where):
        """`stack` has (source, target[, mispredicted[, spec]]), newest first.

        `user` is the value of every user register and of the word on top of the user stack.
        """
        attr = self.attrs[event]
        head = [IDENTIFIER, IP, TID, TIME, ADDR, ID, STREAM_ID, CPU, PERIOD]
        body = self._words(head, event, pid, ip=ip, **where)
        if attr.fields & READ:
            times, each = (attr.read_format & 3).bit_count(), (attr.read_format & 20).bit_count()
            words = [2] + [1] * (times + 2 * (1 + each))
            words = words if attr.read_format & 8 else [1] * (1 + times + each)
            body += self._pack(f"{len(words)}Q", *words)
        if attr.fields & CALLCHAIN:
            body += self._pack(f"{len(chain) + 1}Q", len(chain), *chain)
        if attr.fields & RAW:
            body += self._pack("I", 12) + b"twelve bytes"
        if attr.fields & BRANCH_STACK:
            body += self._pack("Q", len(stack))
            body += self._pack("Q", 5) * bool(stack and attr.branches & HW_INDEX)
            for source, target, missed, spec in ((*entry, 0, 0)[:4] for entry in stack):
                flags = self._bits(0, 1, missed) | self._bits(1, 1, not missed)
                body += self._pack("QQQ", source, target, flags | self._bits(24, 2, spec))
        if attr.fields & REGS_USER:
            values = [0] if user is None else [2] + [user] * attr.registers.bit_count()
            body += self._pack(f"{len(values)}Q", *values)
        if attr.fields & STACK_USER:
            body += self._pack("Q", 0) if user is None else self._pack("4Q", 16, user, 0, 16)
        self.add(9, body, misc)

    def start_spe(self, shift=0, mult=1, zero=0):
        self.add(79, self._pack("QQQ", shift, mult, zero))
        self.add(70, self._pack("I4xQQ", 4, SPE_TYPE, 1))

    def aux(self, payload, *, cpu=0, tid=-1):
        """An AUX record, then AUXTRACE with the payload."""
        payload = payload.ljust(len(payload) + 7 & ~7, b"\0")
        self.side_band(11, self._pack("QQQ", 0, len(payload), 0), tid)
        self.add(AUXTRACE, self._pack("QQQIii4x", len(payload), 0, 0, max(cpu, 0), tid, cpu))
        self.records[-1] += payload

    def raw_attr(self, attr):
        flags = self._bits(10, 1, attr.freq) | self._bits(18, 1, attr.sample_id_all)
        values = attr.config, attr.period, attr.fields, attr.read_format, flags
        raw = self._pack("II5Q24xQQ", attr.type, 128, *values, attr.branches, attr.registers)
        return raw.ljust(128, b"\0")

    def image(self):
        def string(value):
            return self._pack("I", len(text(value))) + text(value)

        attrs = [
            (self.raw_attr(attr), self._pack("Q", 100 + i)) for i, attr in enumerate(self.attrs)
        ]
        names = self._pack("II", len(attrs), 128) + b"".join(
            raw + self._pack("I", 1) + string(attr.name) + ids
            for (raw, ids), attr in zip(attrs, self.attrs, strict=True)
        )
        build_ids = b"".join(
            record(self.order, 0, self._pack("i20sB3x", -1, value, len(value)) + text(path), 0x8002)
            for path, value in self.build_ids
        )
        features = {2: build_ids, 3: string("host"), 6: string(self.architecture), 12: names}
        return Image(attrs, self.records, features, self.order)


@dataclass(frozen=True)
class Image:
    """The contents of a recording. Each attr is its bytes and those of its ids."""

    attrs: list
    records: list
    features: dict = field(default_factory=dict)
    order: str = "<"

    @classmethod
    def read(cls, path):
        """Take apart a finished, little-endian recording in file mode."""
        data = Path(path).read_bytes()

        def section(at):
            offset, size = struct.unpack_from("<QQ", data, at)
            return data[offset : offset + size]

        entry, attrs_at, attrs_size, at, size = struct.unpack_from("<5Q", data, 16)
        attrs = [
            (data[start : start + entry - 16], section(start + entry - 16))
            for start in range(attrs_at, attrs_at + attrs_size, entry)
        ]
        records, end = [], at + size
        while at < end:
            kind, length = struct.unpack_from("<I2xH", data, at)
            length += struct.unpack_from("<Q", data, at + 8)[0] if kind == AUXTRACE else 0
            records.append(data[at : at + length])
            at += length
        bits = [n for n in range(256) if data[72 + n // 8] >> n % 8 & 1]
        return cls(attrs, records, {bit: section(end + 16 * i) for i, bit in enumerate(bits)})

    def kind(self, each):
        return struct.unpack_from(self.order + "I", each)[0]

    def _magic(self):
        return b"PERFILE2" if self.order == "<" else b"2ELIFREP"

    def file(self, *, finished=True, long_bits=64):
        """File mode. A perf that was killed leaves the data's size at 0 and no features."""
        ids = b"".join(ids for _, ids in self.attrs)
        table, ids_at = b"", 104
        for raw, own_ids in self.attrs:
            table += raw + pack(self.order, "QQ", ids_at, len(own_ids))
            ids_at += len(own_ids)
        data, data_at = b"".join(self.records), ids_at + len(table)
        index, at = b"", data_at + len(data) + 16 * len(self.features)
        sections = [self.features[bit] for bit in sorted(self.features)]
        for section in sections:
            index += pack(self.order, "QQ", at, len(section))
            at += len(section)
        bits = sum(1 << bit for bit in self.features)
        longs = [bits >> shift & (1 << long_bits) - 1 for shift in range(0, 256, long_bits)]
        sizes = len(table) // len(self.attrs), ids_at, len(table), data_at, len(data) * finished
        header = self._magic() + pack(self.order, "6Q16x", 104, *sizes)
        header += pack(self.order, "4Q" if long_bits == 64 else "8I", *longs)
        return header + ids + table + data + (index + b"".join(sections)) * finished

    def pipe(self):
        """Pipe mode: the tables become records."""
        records = [record(self.order, 64, raw + ids) for raw, ids in self.attrs]
        for bit, section in sorted(self.features.items()):
            if len(section) < 60_000:
                records.append(record(self.order, 80, pack(self.order, "Q", bit) + section))
        return self._magic() + pack(self.order, "Q", 16) + b"".join(records + self.records)

    def compressed(self, kind=81, piece=1000):
        """One zstd stream that is never closed, cut into records without regard to its content."""
        compressor, records, waiting = zstd.ZstdCompressor(), [], []
        for each in [*self.records, None]:
            if each is not None and self.kind(each) < 64:
                waiting.append(each)
                continue
            stream = compressor.compress(b"".join(waiting), compressor.FLUSH_BLOCK)
            for at in range(0, len(stream), piece):
                body = stream[at : at + piece]
                if kind == 83:
                    body = pack(self.order, "Q", len(body)) + body + b"\xff" * (-len(body) % 8)
                records.append(record(self.order, kind, body))
            records += [each] if each else []
            waiting = []
        return replace(self, records=records)

    def without_rounds(self):
        return replace(self, records=[each for each in self.records if self.kind(each) != ROUND])

    def from_the_future(self):
        """Longer attrs, an unknown feature, and unknown records, some of an odd size."""
        attrs = [
            (raw[:4] + pack(self.order, "I", 200) + raw[8:].ljust(192, b"\0"), ids)
            for raw, ids in self.attrs
        ]
        records = list(self.records)
        for number, at in enumerate(range(len(records), 0, -len(records) // 7 - 1)):
            records.insert(at, record(self.order, (60, 99, 32769)[number % 3], bytes(number * 4)))
        return Image(attrs, records, {**self.features, 200: b"new"}, self.order)

    def directory(self, path, files=3, run=50):
        """As `perf record --threads`: runs of the kernel's records are dealt out to the files."""
        path.mkdir()
        own = [each for each in self.without_rounds().records if self.kind(each) >= 64]
        dealt = [each for each in self.records if self.kind(each) < 64]
        features = {**self.features, 24: pack(self.order, "Q", 1)}
        main = replace(self, records=[*own, record(self.order, 82)], features=features)
        (path / "data").write_bytes(main.file())
        for number in range(files):
            mine = (each for i, each in enumerate(dealt) if i // run % files == number)
            (path / f"data.{number}").write_bytes(b"".join(mine))
        (path / f"data.{files}").touch()
        return path
