"""Building the program in fixtures/inputs, recording it, and converting as a user would."""

import contextlib
import functools
import io
import os
import struct
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from autofdo_py import read_profile
from autofdo_py.backends.afdo.extensions import Directory
from autofdo_py.binary.elf import ElfFile
from autofdo_py.binary.program import open_program
from autofdo_py.cli import main
from tests.binary.builds import compiler
from tests.support import perfdata as pd
from tests.support.tools import FIXTURES, OLD_PROFILE, pmusim, recording_perf, run

SOURCES = FIXTURES / "inputs"
PROGRAM = ("main.c", "sorting.c", "machine.c")
NO_ID = "-Wl,--build-id=none"
BUILD_IDS_FEATURE = 2
LOAD_ADDRESS = 0x5555_0000_0000


def build(path, *flags, cc="gcc", sources=PROGRAM):
    """Compile and link in the folder of `path`, which then also has any .dwo files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    language = "c++" if str(sources[0]).endswith(".cc") else "c"
    inputs = [SOURCES / name for name in sources]
    run(compiler(cc, language), "-O2", "-g", *inputs, *flags, "-o", path, cwd=path.parent)
    return path


def simulate(binary, *options, arguments=(1000, 1000)):
    """Record with pmusim, beside the binary."""
    aarch64 = ElfFile(binary).machine == "aarch64"
    options = ["--period", "503", *options]
    return pmusim(binary.parent / "sim.data", binary, *arguments, options=options, aarch64=aarch64)


@dataclass(frozen=True)
class Recorded:
    binary: Path
    recording: Path


@functools.cache
def _recorded(session_folder, flags, options):
    binary = build(Path(tempfile.mkdtemp(dir=session_folder), "app"), *flags, **dict(options))
    return Recorded(binary, simulate(binary))


@dataclass(frozen=True)
class Converted:
    """A profile, and what the command said about it."""

    path: Path
    data: bytes
    said: str
    part: str = "profile"

    @property
    def measured(self):
        """The same before steering, which for GCC 12 withholds the two functions called `step`."""
        return replace(self, part="measured")

    @functools.cached_property
    def functions(self):
        return getattr(read_profile(self.path), self.part).functions

    def entries(self, name):
        """As measured, of all the functions of that name."""
        return sum(body.head for each, body in self.measured.functions.items() if each.name == name)

    def body(self, name):
        (body,) = [body for function, body in self.functions.items() if function.name == name]
        return body

    @property
    def names(self):
        """Of the functions that were seen to run."""
        return {function.name for function, body in self.functions.items() if _ran(body)}

    @functools.cached_property
    def counts(self):
        """Every count, by function, inline stack and line."""
        counts = Counter()
        pending = [((function,), body) for function, body in self.functions.items()]
        while pending:
            stack, body = pending.pop()
            counts.update({(*stack, location): n for location, n in body.counts.items()})
            pending += [((*stack, call), callee) for call, callee in body.inlined.items()]
        return counts


def bare(profile):
    """The bytes that GCC reads. The rest name the build and its sources."""
    return bytes(Directory(memoryview(profile.read_bytes())).bare)


def _ran(body):
    return any(count > 1 for instance in body.walk() for count in instance.counts.values())


def command(*arguments):
    """Run the command line in this process; return its status, output and messages."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([os.fspath(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


class Workshop:
    """One test's folder, and the builds and recordings that all tests share."""

    def __init__(self, folder, session_folder):
        self.folder = folder
        self._session_folder = session_folder
        self._files = 0

    def new_path(self, suffix):
        self._files += 1
        return self.folder / f"{self._files}{suffix}"

    def recorded(self, *flags, **options):
        """A build with a simulated recording. They are made once, so do not change them."""
        return _recorded(self._session_folder, flags, tuple(options.items()))

    def save(self, data):
        path = self.new_path(".data")
        path.write_bytes(data)
        return path

    def perf_record(self):
        """The start of a command that records for real."""
        return [recording_perf(), "record", "-N", "--no-bpf-event"]

    def perf(self, *program, options="-e cpu-clock:u -c 100000"):
        path = self.new_path(".data")
        run(*self.perf_record(), *options.split(), "-o", path, "--", *program)
        return path

    def convert(self, *arguments, verb="offline"):
        output = self.new_path(".afdo")
        status, printed, said = command(verb, *arguments, "-o", output)
        assert (status, printed) == (0, ""), said
        return Converted(output, bare(output), said)

    def profile(self, recorded, *arguments):
        return self.convert(recorded.recording, "-b", recorded.binary, *arguments)

    def refusal(self, *arguments, verb="offline"):
        """Return the one message of a conversion that must fail and leave its output alone."""
        output = self.new_path(".afdo")
        output.write_bytes(OLD_PROFILE)
        before = set(self.folder.iterdir())
        status, printed, said = command(verb, "-o", output, *arguments)
        assert (status, printed) == (1, ""), said
        assert said.startswith("autofdo-py: error: ")
        assert said.count("\n") == 1
        assert output.read_bytes() == OLD_PROFILE
        assert set(self.folder.iterdir()) == before
        return said


def without_build_ids(recording):
    """The image of a recording as `perf record -B` would have left it."""
    image = pd.Image.read(recording)
    return replace(image, features={**image.features, BUILD_IDS_FEATURE: b""})


def map_binary(writer, binary, pid=1, *, path=None, with_id=True, **options):
    """Add the mapping that the loader would make of a position-independent binary's code."""
    elf = ElfFile(binary)
    ((offset, address, size),) = elf.code_segments
    into_page = offset % 4096
    length = into_page + size + -(offset + size) % 4096
    writer.mmap(
        pid,
        LOAD_ADDRESS + address - into_page,
        length,
        str(path or binary),
        offset - into_page,
        build_id=elf.build_id if with_id else None,
        **options,
    )


def address_of(binary, name):
    """Where `map_binary` puts a function."""
    return LOAD_ADDRESS + open_program(binary).symbol_address(name)


def stacks_of(recorded):
    """The branch stacks of a simulated recording that lie in its binary, in ELF addresses."""
    records = pd.Image.read(recorded.recording).records
    name = os.fsencode(recorded.binary) + b"\0"
    mapping = next(r for r in records if r[0] == 10 and r[72:].startswith(name))
    start, length, offset = struct.unpack_from("<3Q", mapping, 16)
    segment = ElfFile(recorded.binary).code_segments[0]
    bias = start - offset + segment.file_offset - segment.address
    stacks = [
        [entry[:2] for entry in struct.iter_unpack("<3Q", r[48:])] for r in records if r[0] == 9
    ]
    return [
        [(source - bias, target - bias) for source, target in stack]
        for stack in stacks
        if len(stack) == 32 and all(0 <= end - start < length for entry in stack for end in entry)
    ]


def add_stacks(writer, stacks, pid=1, *, base=LOAD_ADDRESS, **options):
    """Add one sample for each stack; a timer's has only the newest target."""
    for stack in stacks:
        entries = [(source + base, target + base) for source, target in stack]
        writer.sample(pid, entries[0][1], entries, **options)
