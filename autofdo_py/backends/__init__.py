"""The back ends, each of which writes a measured profile for one kind of reader.

A new one is a module with an `encode` function, as `interface.py` describes, and a row here.
`gcda` has no row, since its files are made during the build, which `build_flags.py` prepares.
"""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from autofdo_py.support.output_files import FOLDED, LLVM_TEXT, PROFILE, OutputError, OutputKind

if TYPE_CHECKING:
    from autofdo_py.backends.interface import Encoder


class Backend(NamedTuple):
    """What can be known of a back end without importing it, which `--help` has no time for."""

    module: str
    suffix: str
    kind: OutputKind
    is_for_gcc: bool = False
    """Whether its files are written for one GCC release."""
    has_extensions: bool = False
    """Whether they can hold further sections, such as branches and a memory profile."""

    def load(self) -> "Encoder":
        return importlib.import_module(f"{__name__}.{self.module}")


DEFAULT_FORMAT = "gcov"
"""What users call the afdo format, after `create_gcov`."""
BACKENDS = {
    DEFAULT_FORMAT: Backend("afdo.backend", ".afdo", PROFILE, is_for_gcc=True, has_extensions=True),
    "llvm": Backend("llvm", ".prof", LLVM_TEXT),
    "folded": Backend("folded", ".folded", FOLDED),
}
"""By the name that `--format` takes."""


def backend_for(format: str) -> Backend:
    if format not in BACKENDS:
        raise OutputError(f"there is no format {format}; choose one of: {', '.join(BACKENDS)}")
    return BACKENDS[format]
