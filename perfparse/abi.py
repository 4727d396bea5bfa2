"""Numbers from linux/perf_event.h and from perf's file format, under the names they have there."""

import sys
from enum import IntEnum


class Record(IntEnum):
    """PERF_RECORD_*. The kernel writes those below 64, and perf the rest."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    AUX = 11
    ITRACE_START = 12
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    HEADER_ATTR = 64
    HEADER_TRACING_DATA = 66
    HEADER_BUILD_ID = 67
    FINISHED_ROUND = 68
    AUXTRACE_INFO = 70
    AUXTRACE = 71
    EVENT_UPDATE = 78
    TIME_CONV = 79
    HEADER_FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83


class Field(IntEnum):
    """PERF_SAMPLE_*: the bits of `sample_type`."""

    IP = 1 << 0
    TID = 1 << 1
    TIME = 1 << 2
    ADDR = 1 << 3
    READ = 1 << 4
    CALLCHAIN = 1 << 5
    ID = 1 << 6
    CPU = 1 << 7
    PERIOD = 1 << 8
    STREAM_ID = 1 << 9
    RAW = 1 << 10
    BRANCH_STACK = 1 << 11
    REGS_USER = 1 << 12
    STACK_USER = 1 << 13
    IDENTIFIER = 1 << 16


SAMPLE_HEAD = (
    Field.IDENTIFIER,
    Field.IP,
    Field.TID,
    Field.TIME,
    Field.ADDR,
    Field.ID,
    Field.STREAM_ID,
    Field.CPU,
    Field.PERIOD,
)
"""The one-word fields that open a sample, in their order, which is not that of their bits."""

SAMPLE_ID = (Field.TID, Field.TIME, Field.ID, Field.STREAM_ID, Field.CPU, Field.IDENTIFIER)
"""The one-word fields that close the kernel's other records under `sample_id_all`."""


class ReadFormat(IntEnum):
    """PERF_FORMAT_*: the bits of `read_format`."""

    TOTAL_TIME_ENABLED = 1 << 0
    TOTAL_TIME_RUNNING = 1 << 1
    ID = 1 << 2
    GROUP = 1 << 3
    LOST = 1 << 4


class Branch(IntEnum):
    """PERF_SAMPLE_BRANCH_*: the bits of `branch_sample_type`."""

    ANY = 1 << 3
    ANY_CALL = 1 << 4
    ANY_RETURN = 1 << 5
    IND_CALL = 1 << 6
    ABORT_TX = 1 << 7
    IN_TX = 1 << 8
    NO_TX = 1 << 9
    COND = 1 << 10
    CALL_STACK = 1 << 11
    IND_JUMP = 1 << 12
    CALL = 1 << 13
    HW_INDEX = 1 << 17


class Misc(IntEnum):
    """PERF_RECORD_MISC_*. The meaning of a high bit depends on the type of record."""

    CPUMODE_MASK = 7
    USER = 2
    GUEST_KERNEL = 4
    MMAP_DATA = 1 << 13
    COMM_EXEC = 1 << 13
    FORK_EXEC = 1 << 13
    SWITCH_OUT = 1 << 13
    MMAP_BUILD_ID = 1 << 14
    BUILD_ID_SIZE = 1 << 15


class Feature(IntEnum):
    """HEADER_*: the optional sections after the data."""

    BUILD_ID = 2
    HOSTNAME = 3
    ARCH = 6
    EVENT_DESC = 12
    DIR_FORMAT = 24


RECORD_HEADER_SIZE = 8
NO_TASK = 0xFFFF_FFFF
"""The pid, tid or CPU -1. As the pid of a mapping it stands for the kernel."""
NATIVE_BYTE_ORDER = "<" if sys.byteorder == "little" else ">"
"""That of the records in a ring buffer."""
