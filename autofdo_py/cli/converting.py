"""What the commands that make a profile share: its options, writing it, and the closing summary."""

import argparse
import math
import shlex
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.backends import BACKENDS, DEFAULT_FORMAT
from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release
from autofdo_py.backends.gcda import GCDA_RELEASES
from autofdo_py.cli.options import (
    add_debug_dir_argument,
    add_gcc_argument,
    add_jobs_argument,
    output_path,
)
from autofdo_py.cli.terminal import say

if TYPE_CHECKING:
    from pathlib import Path

    from autofdo_py import Conversion, Converter, WrittenProfile
    from autofdo_py.profile.model import SourceProfile

_CXX_SUFFIXES = (".cc", ".cp", ".cpp", ".cxx", ".c++", ".cppm", ".ixx", ".C", ".CPP", ".ii")


class _DefaultOutput(str):
    """An output that the user has not named."""


class _ChooseFormat(argparse.Action):
    """Keeps a file that GCC cannot read from taking the name that GCC looks for."""

    def __call__(
        self, _: object, arguments: argparse.Namespace, value: object, *__: object
    ) -> None:
        arguments.format = value
        if not has_output(arguments):
            arguments.output = _DefaultOutput(f"fbdata{BACKENDS[arguments.format].suffix}")


def add_conversion_arguments(
    parser: argparse.ArgumentParser, without_binary: str | None = None
) -> None:
    add = parser.add_argument
    add("-b", "--binary", action="append", default=[], required=without_binary is None,
        help="a profiled program or library, built with -g, or its debug file; may be repeated"
        + (f" (default: {without_binary})" if without_binary else ""))  # fmt: skip
    add("-o", "--output", default=_DefaultOutput("fbdata.afdo"), metavar="FILE", type=output_path,
        help="the profile to write, - for standard output, or FOLDER/ for one per binary "
        "(default: %(default)s)")  # fmt: skip
    add_gcc_argument(parser, "the one that built the binary")
    add("--format", choices=BACKENDS, default=DEFAULT_FORMAT, action=_ChooseFormat,
        help="GCC's profile, LLVM's text sample profile, or folded inline stacks "
        "(default: %(default)s)")  # fmt: skip
    add("--branches", action="store_true", help="add a section that says how each branch went")
    add("--no-extensions", action="store_true", help="write only the part that GCC reads")
    add_debug_dir_argument(parser)
    add("--allow-thin", action="store_true", help="write a profile even from very few samples")
    add_jobs_argument(parser)


def has_output(arguments: argparse.Namespace) -> bool:
    """Whether -o was given."""
    return not isinstance(arguments.output, _DefaultOutput)


def wants_extensions(arguments: argparse.Namespace) -> bool:
    """Whether the output can hold the sections that GCC does not read."""
    return BACKENDS[arguments.format].has_extensions and not arguments.no_extensions


def check_output(arguments: argparse.Namespace) -> None:
    """Refuse an output that cannot be written, or cannot hold what was asked for."""
    for option in ("branches", "memprof"):
        if getattr(arguments, option, None) and not wants_extensions(arguments):
            arguments.parser.error(f"--{option} cannot go with --no-extensions or another --format")
    if arguments.gcc and not BACKENDS[arguments.format].is_for_gcc:
        arguments.parser.error(f"--gcc cannot go with --format {arguments.format}")
    autofdo_py.check_output(arguments.output, format=arguments.format)


def prepare(arguments: argparse.Namespace, include_system: bool = False) -> "Converter":
    """Check the binaries and the output, before the long part begins."""
    check_output(arguments)
    return autofdo_py.Converter(
        arguments.binary,
        include_system=include_system,
        debug_dirs=arguments.debug_dir,
        event=getattr(arguments, "event", None),
        allow_thin=arguments.allow_thin,
        branches=arguments.branches,
        jobs=arguments.jobs,
    )


def finish(arguments: argparse.Namespace, conversion: "Conversion") -> None:
    """Write the profiles and say what they hold and how to use them."""
    arguments.conversion = conversion  # so that `main` decides whether it is worth freeing
    written = autofdo_py.write_profiles(
        conversion,
        arguments.output,
        arguments.gcc,
        format=arguments.format,
        extensions=not arguments.no_extensions,
    )
    describe(conversion, written, arguments.gcc is not None, wants_extensions(arguments))


def describe(
    conversion: "Conversion", written: list["WrittenProfile"], chosen: bool, extensions: bool = True
) -> None:
    """`chosen` is whether the user has had a say in the release."""
    from autofdo_py.samples.counts import GOOD_SAMPLES, SampleKind

    for note in conversion.notes:
        say(note)
    counts, event = conversion.counts, conversion.event
    used = sum(binary.samples for binary in conversion.binaries)
    say(
        f"used {used:,} of {counts.samples[event]:,} {event.name} samples "
        + counts.describe_losses()
        + (f"; unreadable recordings: {counts.unreadable:,}" if counts.unreadable else "")
    )
    if conversion.unused:
        say(f"not used: {conversion.unused}")
    if event.kind is not SampleKind.BRANCH_STACK and 0 < used < GOOD_SAMPLES:
        times = math.ceil(GOOD_SAMPLES / used)
        say(f"a good profile takes {GOOD_SAMPLES:,} samples; record {times:,} times as long")
    if hits := sum(each.hits for (_, of), each in counts.modules.items() if of == event):
        say(f"probes added {hits:,} hits on branches and values")
    for profile in written:
        _describe_file(profile, chosen, extensions)


def _describe_file(profile: "WrittenProfile", chosen: bool, extensions: bool) -> None:
    for note in profile.notes:
        say(note)
    reader = profile.gcc
    if profile.gcc and profile.built_by not in (profile.gcc, None):
        how = "as asked" if chosen else "the nearest supported release"
        reader = profile.gcc if chosen else max(profile.gcc, profile.built_by or 0)
        say(f"built by GCC {profile.built_by}, written for GCC {profile.gcc}, {how}")
    binaries = ", ".join(binary.path for binary in profile.binaries)
    say(f"wrote {profile.path}: {profile.functions:,} functions of {binaries}")
    if reader:
        sources = [binary.profile for binary in profile.binaries]
        say(how_to_rebuild(profile.path, reader, sources, is_measured=extensions))


def how_to_rebuild(
    path: "Path", gcc: int, sources: list["SourceProfile"], is_measured: bool
) -> str:
    """`sources` went into the file, and `is_measured` is whether it holds their measured counts."""
    flags = shlex.quote(f"-fauto-profile={path.absolute()}")
    if is_measured and gcc in GCDA_RELEASES:
        flags = f"{flags_command(path)}, which as a rule gains more than {flags}"
    if not DIALECTS[nearest_release(gcc)].survives_cxx_lto and any(map(_has_cxx, sources)):
        flags += " (with -flto, that crashes it on some C++)"
    return f"rebuild with GCC {gcc}, the same flags and {flags}"


def flags_command(path: "Path", *options: str) -> str:
    """What to type in a shell to get the flags that apply a profile."""
    return f"$({shlex.join(['autofdo-py', 'flags', str(path.absolute()), *options])})"


def _has_cxx(profile: "SourceProfile") -> bool:
    """Names and paths count too, since the units are unknown after -flto or from create_gcov."""
    from autofdo_py.profile.trees import tables_of

    files = {*profile.units, *(definition.path for definition in profile.definitions)}
    if any(file.endswith(_CXX_SUFFIXES) for file in files):
        return True
    tables = tables_of(profile)
    return any(name.startswith("_Z") for name in tables.names_in(tables.instances))
