"""The tables of the memprof section, and their rows."""

VERSION = 1
BUCKETS, FUNCTIONS, FRAMES, SCHEMA, CONTEXTS, CALL_SITES, LISTS, COUNTS, NAMES = range(9)

# A span is two u32: a first row of another table, and a number of rows.
FUNCTION = "<Q8I"  # GUID; spans of its name, contexts, frames and call sites
FRAME = "<4I"  # function, line offset, column, flags
FIELD = "<II"  # tag, width
CONTEXT = "<4I"  # spans of its stack and histogram; a bit for each field and their values follow
CALL_SITE = "<4I"  # spans of its frames and callees
IS_INLINE = 1
CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


def bucket_of(guid: int, buckets: int) -> int:
    """By the high bits, so that functions in the order of their GUIDs are in that of buckets."""
    return (guid >> 32) * buckets >> 32
