"""The kernel's interface: struct perf_event_attr, the system call, its ioctls and its failures.

Names follow linux/perf_event.h.
"""

import ctypes
import enum
import errno
import fcntl
import os
import struct
import sys
from dataclasses import dataclass

from pmu.errors import PmuError, UnsupportedError
from pmu.machine import Machine

TYPE_HARDWARE, TYPE_SOFTWARE, TYPE_BREAKPOINT = 0, 1, 5
HW_CPU_CYCLES = 0
SW_CPU_CLOCK, SW_TASK_CLOCK, SW_DUMMY = 0, 1, 9
PMU_TYPE_SHIFT = 32
BRANCH_USER, BRANCH_ANY = 1 << 0, 1 << 3
FORMAT_TIME_RUNNING, FORMAT_LOST = 1 << 1, 1 << 4
BREAKPOINT_EXECUTE = 4

# PERF_ATTR_SIZE_VER5, which Linux has known since 4.1.
_ATTR_LAYOUT = struct.Struct("=II QQQQQ 4x I Q Q QQ I 20x")

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
EVERY_PROCESS = -1
_FLAG_PID_CGROUP, _FLAG_FD_CLOEXEC = 4, 8
_IOC_ENABLE, _IOC_DISABLE, _IOC_SET_OUTPUT, _IOC_ID = 0x2400, 0x2401, 0x2405, 0x80082407
_IOC_REFRESH = 0x2402


class Flag(enum.IntFlag):
    """The attr's bit fields, as a little-endian machine lays them out."""

    DISABLED = 1 << 0
    INHERIT = 1 << 1
    EXCLUDE_KERNEL = 1 << 5
    EXCLUDE_HV = 1 << 6
    MMAP = 1 << 8
    COMM = 1 << 9
    FREQ = 1 << 10
    ENABLE_ON_EXEC = 1 << 12
    TASK = 1 << 13
    NO_SKID = 2 << 15  # precise_ip = 2
    SAMPLE_ID_ALL = 1 << 18
    EXCLUDE_GUEST = 1 << 20
    MMAP2 = 1 << 23
    COMM_EXEC = 1 << 24
    CONTEXT_SWITCH = 1 << 26
    BUILD_ID = 1 << 34


@dataclass(frozen=True)
class EventAttr:
    """What to count and what to record; `bytes(attr)` is the structure that the kernel takes.

    The wake-up marks stay 0, which wakes the reader when a ring is half full, whatever its size.
    """

    type: int
    config: int
    sample_period: int
    """A frequency if `Flag.FREQ` is set."""
    sample_type: int
    """Bits of `perfparse.abi.Field`."""
    flags: Flag
    read_format: int = 0
    config1: int = 0
    """Of a breakpoint, the address."""
    config2: int = 0
    """Of a breakpoint, the length."""
    branch_sample_type: int = 0
    sample_regs_user: int = 0
    sample_stack_user: int = 0
    bp_type: int = 0

    def __bytes__(self) -> bytes:
        return _ATTR_LAYOUT.pack(
            self.type,
            _ATTR_LAYOUT.size,
            self.config,
            self.sample_period,
            self.sample_type,
            self.read_format,
            self.flags,
            self.bp_type,
            self.config1,
            self.config2,
            self.branch_sample_type,
            self.sample_regs_user,
            self.sample_stack_user,
        )


def open_event(attr: EventAttr, pid: int, cpu: int, is_cgroup: bool = False) -> int:
    """Return the descriptor of a new event, or raise OSError. A cgroup's `pid` is its folder."""
    architecture = os.uname().machine
    if sys.platform != "linux" or architecture not in _PERF_EVENT_OPEN:
        raise PmuError(
            f"live sampling needs Linux on x86-64 or AArch64, not {sys.platform} on {architecture}",
            "record with perf and convert the recording",
        )
    flags = _FLAG_FD_CLOEXEC | _FLAG_PID_CGROUP * is_cgroup
    number, *rest = map(ctypes.c_long, (_PERF_EVENT_OPEN[architecture], pid, cpu, -1, flags))
    writable_attr = ctypes.create_string_buffer(bytes(attr))
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(number, writable_attr, *rest)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd


def event_id(fd: int) -> int:
    """Return the id that the event's records carry, also in the tasks that inherit it."""
    return int.from_bytes(fcntl.ioctl(fd, _IOC_ID, bytes(8)), sys.byteorder)


def enable(fd: int) -> None:
    """Start the event and its inherited copies."""
    fcntl.ioctl(fd, _IOC_ENABLE, 0)


def enable_for(fd: int, samples: int) -> None:
    """Start an event that nobody inherits. It stops by itself after these many samples."""
    fcntl.ioctl(fd, _IOC_REFRESH, samples)


def disable(fd: int) -> None:
    """Stop the event and its inherited copies."""
    fcntl.ioctl(fd, _IOC_DISABLE, 0)


def share_ring(fd: int, owner_fd: int) -> None:
    """Send an event's records to the ring of another."""
    fcntl.ioctl(fd, _IOC_SET_OUTPUT, owner_fd)


def event_count(fd: int) -> int:
    """Return what the event and its inherited copies have counted."""
    return _read_values(fd)[0]


def format_value(fd: int) -> int:
    """Return the one value beside the count that the event's `read_format` asks for."""
    return _read_values(fd)[1]


def _read_values(fd: int) -> memoryview:
    return memoryview(os.read(fd, 16)).cast("Q")


def explain_refusal(
    error: OSError, event_name: str, machine: Machine, whole_cpus: bool = False
) -> PmuError:
    """Turn a failure of `open_event` into a cause and a remedy."""
    cause = f"the kernel refused the event {event_name} ({error.strerror})"
    if error.errno in (errno.EACCES, errno.EPERM):
        level = machine.setting("paranoid")
        highest = 0 if whole_cpus else 2
        if level is not None and level > highest:
            remedy = f"run `sudo sysctl kernel.perf_event_paranoid={highest}`, or get CAP_PERFMON"
            if level > 2:  # Debian's and Ubuntu's perf_paranoid_any, which CAP_PERFMON cannot pass
                also = " and get CAP_PERFMON" if whole_cpus else ""
                remedy = (
                    f"run `sudo sysctl kernel.perf_event_paranoid=2`{also}, or get CAP_SYS_ADMIN"
                )
            return UnsupportedError(f"{cause}: kernel.perf_event_paranoid is {level}", remedy)
        return UnsupportedError(
            f"{cause}: a seccomp filter or security module forbids perf_event_open",
            "in a container, add the capability PERFMON (docker run --cap-add PERFMON)",
        )
    if error.errno == errno.ENOSYS:
        return UnsupportedError(cause, "use a kernel with CONFIG_PERF_EVENTS, outside any emulator")
    if error.errno in (errno.EMFILE, errno.ENFILE):
        # Not a reason to fall back to a poorer source.
        return PmuError(cause, "raise the limit on open files (ulimit -n) to four for each CPU")
    if error.errno == errno.EBUSY:
        return UnsupportedError(cause, "stop the other profiler that holds this PMU")
    return UnsupportedError(cause, "choose another source with --pmu")
