"""What a back end is given, and what it returns."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from autofdo_py.binary.program import Program
from autofdo_py.profile.model import SourceProfile
from autofdo_py.samples.counts import Event, RecordingCounts

if TYPE_CHECKING:
    from autofdo_py.memprof.memory_profile import MemoryProfile


@dataclass(frozen=True)
class BinaryProfile:
    """The profile of one binary, and where it came from."""

    path: str
    profile: SourceProfile
    samples: int
    """Those in code that has debug information."""
    built_by: int | None
    """The GCC release that compiled most of the executed code."""
    program: Program
    inferred: bool = False
    """The counts were fitted to the control-flow graph, and not read off branch stacks."""


@dataclass(frozen=True)
class Conversion:
    """The profiles of one or more binaries, all from one event."""

    binaries: list[BinaryProfile]
    event: Event
    counts: RecordingCounts
    notes: list[str]
    """What was chosen or left out along the way, for the user to read."""
    min_samples: int = 0
    """A binary with fewer can be part of a combined profile, but gets none of its own."""
    memory: "MemoryProfile | None" = None
    """Goes into every file that is written."""
    branches: bool = False
    """Whether the files get a branches section."""
    unused: str = ""
    """Where the event's other samples are, for the user to read."""

    @property
    def built_by(self) -> int | None:
        """The GCC release of the binary with the most samples, among those that GCC built."""
        compiled = [binary for binary in self.binaries if binary.built_by]
        return max(compiled, key=lambda binary: binary.samples).built_by if compiled else None


class EncodeOptions(NamedTuple):
    """The user's choices. A back end ignores those that its format has no use for."""

    gcc: int | None = None
    """The release that will read the file; by default, the one that built the binaries."""
    extensions: bool = True


class Encoded(NamedTuple):
    """The bytes of one file, and what to tell the user of it."""

    data: bytes
    functions: int
    gcc: int | None = None
    """The release that can read it, if it is for GCC."""
    notes: Sequence[str] = ()


class Encoder(Protocol):
    """The module of a back end."""

    def encode(self, conversion: Conversion, options: EncodeOptions) -> Encoded:
        """Make one file of all the conversion's binaries, and leave their profiles unchanged."""


def encode_lines(conversion: Conversion, lines: Iterable[str]) -> Encoded:
    """The result of a back end whose format is text."""
    functions = (each for b in conversion.binaries for each in b.profile.functions.items())
    names = {function.name for function, body in functions if body.total}
    return Encoded(os.fsencode("".join(f"{line}\n" for line in lines)), len(names))


def one_line(name: str) -> str:
    """Keep a name from breaking a line of a text format."""
    return re.sub(r"[\x00-\x1f]", "?", name)
