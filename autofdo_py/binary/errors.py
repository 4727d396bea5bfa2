"""What can be wrong with a binary or its debug information."""

import contextlib
import struct
from collections.abc import Iterator

from autofdo_py.support.errors import AutofdoError


class BinaryError(AutofdoError):
    """A file cannot be used as the profiled binary."""


class NoDebugInfoError(BinaryError):
    """The binary's debug information, or a part of it, is nowhere to be found."""


class FormatError(Exception):
    """A defect met while parsing; `reading` adds the file's name and the remedy."""


@contextlib.contextmanager
def reading(path: str, what: str) -> Iterator[None]:
    """Report a failure to parse `what` in this file as a BinaryError.

    The parsers leave bounds checks to Python, since their inner loops cannot afford their own,
    so an offset that points outside its section arrives here as one of the built-in errors.
    """
    try:
        yield
    except (FormatError, LookupError, ValueError, OverflowError, struct.error) as error:
        cause = error if isinstance(error, FormatError) else "a field is out of range"
        raise BinaryError(
            f"{path}: cannot read its {what}: {cause}; if the file is damaged, "
            "copy or build it again"
        ) from error
