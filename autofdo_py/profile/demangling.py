"""Function names as people write them."""

import functools
from contextlib import suppress

import pycxxfilt

_LONGEST = 8192  # the demangler recurses, and a name from a file can nest without end


@functools.lru_cache(maxsize=1 << 16)
def demangled(name: str) -> str:
    """The name itself if it is not a valid mangled one."""
    with suppress(ValueError):
        if name.startswith(("_Z", "_R")) and len(name) <= _LONGEST:
            return pycxxfilt.demangle(name) or name
    return name
