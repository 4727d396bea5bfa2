"""struct perf_event_attr, as far as it is used here. Names follow linux/perf_event.h."""

import enum
import struct
from dataclasses import dataclass

TYPE_HARDWARE, TYPE_SOFTWARE = 0, 1
HW_CPU_CYCLES = 0
SW_CPU_CLOCK, SW_TASK_CLOCK, SW_DUMMY = 0, 1, 9
PMU_TYPE_SHIFT = 32
BRANCH_USER, BRANCH_ANY = 1 << 0, 1 << 3
FORMAT_LOST = 1 << 4

# PERF_ATTR_SIZE_VER5, which Linux has known since 4.1.
_LAYOUT = struct.Struct("=II QQQQQ 8x Q Q QQ I 20x")


class Sample(enum.IntFlag):
    """Bits of sample_type."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    CPU = 1 << 7
    PERIOD = 1 << 8
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    IDENTIFIER = 1 << 16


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
    sample_type: Sample
    flags: Flag
    read_format: int = 0
    config1: int = 0
    config2: int = 0
    branch_sample_type: int = 0
    sample_regs_user: int = 0
    sample_stack_user: int = 0

    def __bytes__(self) -> bytes:
        return _LAYOUT.pack(
            self.type,
            _LAYOUT.size,
            self.config,
            self.sample_period,
            self.sample_type,
            self.read_format,
            self.flags,
            self.config1,
            self.config2,
            self.branch_sample_type,
            self.sample_regs_user,
            self.sample_stack_user,
        )
