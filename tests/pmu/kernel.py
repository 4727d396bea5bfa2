"""A stand-in for the kernel's side of perf events, writing to real shared memory."""

import errno
import mmap
import os
import struct
from types import SimpleNamespace

from pmu import perf_event, rate, ring, sampler
from pmu.perf_event import Flag

DATA_HEAD, AUX_HEAD, AUX_OFFSET = 1024, 1056, 1072


def refuse(code):
    raise OSError(code, os.strerror(code))


class Event:
    """One descriptor, backed by a memfd."""

    def __init__(self, attr, pid, cpu, page_bytes):
        self.attr, self.pid, self.cpu, self.page_bytes = attr, pid, cpu, page_bytes
        self.fd = os.memfd_create("event")
        os.ftruncate(self.fd, 64 << 20)
        self.data_bytes = self.aux_bytes = self.enables = 0
        self.output = None
        self.is_running = not attr.flags & Flag.DISABLED
        self.unpublished_aux = b""

    def words(self, offset):
        return struct.unpack("QQ", os.pread(self.fd, 16, offset))

    def write_records(self, data):
        """Add to the data ring if there is room, and tell whether there was."""
        return self._write(data, DATA_HEAD, self.page_bytes, self.data_bytes)

    def write_aux(self, data):
        return self._write(data, AUX_HEAD, *self.words(AUX_OFFSET))

    def _write(self, data, head_offset, base, size):
        head, tail = self.words(head_offset)
        if head + len(data) - tail > size:
            return False
        before_wrap = size - head % size
        os.pwrite(self.fd, data[:before_wrap], base + head % size)
        os.pwrite(self.fd, data[before_wrap:], base)
        os.pwrite(self.fd, struct.pack("Q", head + len(data)), head_offset)
        return True


class Kernel:
    """Replaces the system calls. Set `check` to refuse attrs, `lock_limit` to refuse mappings."""

    def __init__(self, monkeypatch):
        self.events = {}
        self.check = lambda attr: None
        self.page_bytes = 4096
        self.lock_limit = 1 << 40
        self.interrupt_cost_ns = 1000
        self._maps = []
        monkeypatch.setattr(perf_event, "open_event", self._open)
        monkeypatch.setattr(perf_event, "event_id", lambda fd: 1 + (self.events[fd].attr.type == 1))
        monkeypatch.setattr(perf_event, "enable", self._enable)
        monkeypatch.setattr(perf_event, "disable", self._disable)
        monkeypatch.setattr(perf_event, "share_ring", self._share)
        monkeypatch.setattr(perf_event, "format_value", lambda fd: 0)
        monkeypatch.setattr(rate, "interrupt_cost_ns", lambda: self.interrupt_cost_ns)
        monkeypatch.setattr(ring, "mmap", SimpleNamespace(mmap=self._map))
        for module in (ring, sampler):
            monkeypatch.setattr(module, "page_bytes", lambda: self.page_bytes)

    def rings(self):
        """The event that owns each CPU's ring."""
        return {event.cpu: event for event in self.events.values() if event.data_bytes}

    def locked_bytes(self):
        return sum(len(each) for each in self._maps if not each.closed)

    def _open(self, attr, pid, cpu, is_cgroup=False):
        self.check(attr)
        event = Event(attr, pid, cpu, self.page_bytes)
        self.events[event.fd] = event
        return event.fd

    def _enable(self, fd):
        self.events[fd].enables += 1
        self.events[fd].is_running = True

    def _disable(self, fd):
        """As `arm_spe_pmu_stop` does, publish the AUX data that the hardware has written."""
        event = self.events[fd]
        event.is_running = False
        if event.unpublished_aux:
            assert (event.output or event).write_aux(event.unpublished_aux)
            event.unpublished_aux = b""

    def _share(self, fd, owner_fd):
        event, owner = self.events[fd], self.events[owner_fd]
        if event.cpu != owner.cpu or not owner.data_bytes:
            refuse(errno.EINVAL)
        event.output = owner

    def _map(self, fd, length, offset=0):
        event = self.events[fd]
        ring_bytes = length if offset else length - self.page_bytes
        if ring_bytes.bit_count() != 1 or ring_bytes % self.page_bytes:
            refuse(errno.EINVAL)
        if offset:
            expected = (self.page_bytes + event.data_bytes, length)
            if event.words(AUX_OFFSET) != expected or offset != expected[0]:
                refuse(errno.EINVAL)
            if length < 2 * self.page_bytes:
                refuse(errno.EINVAL)
        if self.locked_bytes() + length > self.lock_limit:
            refuse(errno.EPERM)
        setattr(event, "aux_bytes" if offset else "data_bytes", ring_bytes)
        self._maps.append(mmap.mmap(fd, length, offset=offset))
        return self._maps[-1]
