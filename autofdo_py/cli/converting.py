"""The options and the closing summary that the converting commands share."""

import argparse
import shlex
import sys
from typing import TYPE_CHECKING, BinaryIO

import autofdo_py
from autofdo_py.cli.options import add_gcc_argument, add_list_argument, listed_names, positive
from autofdo_py.cli.terminal import progress_bar, say
from autofdo_py.formats.gcc_releases import DIALECTS
from autofdo_py.formats.suffixes import SUFFIXES

if TYPE_CHECKING:
    from pathlib import Path

    from autofdo_py import Conversion, Converter, RecordingCounts, WrittenProfile


class _DefaultOutput(str):
    """An output that the user has not named."""


class _ChooseFormat(argparse.Action):
    """Keeps a file that GCC cannot read from taking the name that GCC looks for."""

    def __call__(
        self, _: object, arguments: argparse.Namespace, value: object, *__: object
    ) -> None:
        arguments.format = value
        if not has_output(arguments):
            arguments.output = _DefaultOutput(f"fbdata{SUFFIXES[arguments.format]}")


def add_conversion_arguments(
    parser: argparse.ArgumentParser, without_binary: str | None = None
) -> None:
    add = parser.add_argument
    add("-b", "--binary", action="append", default=[], required=without_binary is None,
        help="a profiled program or library, built with -g, or its debug file; may be repeated"
        + (f" (default: {without_binary})" if without_binary else ""))  # fmt: skip
    add("-o", "--output", default=_DefaultOutput("fbdata.afdo"), metavar="FILE",
        help="the profile to write, or FOLDER/ for one per binary "
        "(default: %(default)s)")  # fmt: skip
    add_gcc_argument(parser, "the one that built the binary")
    add("--format", choices=SUFFIXES, default="gcov", action=_ChooseFormat,
        help="GCC's profile, LLVM's text sample profile, or folded inline stacks "
        "(default: %(default)s)")  # fmt: skip
    add("--branches", action="store_true", help="add a section that says how each branch went")
    add("--no-extensions", action="store_true", help="write only the part that GCC reads")
    add("--debug-dir", action="append", default=[], metavar="FOLDER",
        help="also look here for debug files; may be repeated")  # fmt: skip
    add("--allow-thin", action="store_true", help="write a profile even from very few samples")
    add("-j", "--jobs", type=positive, metavar="N",
        help="the most processes to work in (default: the usable CPUs, up to 8)")  # fmt: skip


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="PERF_DATA",
        help="files or folders from perf record, files from --counts, "
        "or - for standard input")  # fmt: skip
    add_list_argument(parser, "recordings")
    add("--keep-going", action="store_true", help="skip recordings that cannot be read")
    add("--scheduler", metavar="ADDRESS", help="count the recordings on this Dask cluster")
    add("--event", metavar="NAME", help="the recorded event to use (default: the most telling)")
    add("--memprof", action="append", default=[], metavar="FILE",
        help="add a memory profile that `memprof import` reads; may be repeated")  # fmt: skip


def recording_source(name: str) -> str | BinaryIO:
    return sys.stdin.buffer if name == "-" else name


def has_output(arguments: argparse.Namespace) -> bool:
    """Whether -o was given."""
    return not isinstance(arguments.output, _DefaultOutput)


def wants_extensions(arguments: argparse.Namespace) -> bool:
    """Whether the output can hold the sections that GCC does not read."""
    return arguments.format == "gcov" and not arguments.no_extensions


def check_output(arguments: argparse.Namespace) -> None:
    """Refuse an output that cannot be written, or cannot hold what was asked for."""
    for option in ("branches", "memprof"):
        if getattr(arguments, option, None) and not wants_extensions(arguments):
            arguments.parser.error(f"--{option} cannot go with --no-extensions or another --format")
    if arguments.gcc and arguments.format != "gcov":
        arguments.parser.error(f"--gcc cannot go with --format {arguments.format}")
    autofdo_py.check_output(arguments.output)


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


def convert_recordings(arguments: argparse.Namespace, include_system: bool = False) -> None:
    """All that `offline` does."""
    from dataclasses import replace

    converter = prepare(arguments, include_system)
    memory, notes = None, list[str]()
    if arguments.memprof:
        imported = autofdo_py.read_memory_profile(
            arguments.memprof, arguments.binary, arguments.debug_dir
        )
        memory, notes = imported.memory, imported.notes
    conversion = converter.convert(read(arguments))
    finish(arguments, replace(conversion, memory=memory, notes=conversion.notes + notes))


def read(arguments: argparse.Namespace) -> "RecordingCounts":
    sources = [*map(recording_source, arguments.inputs)]
    sources += listed_names(arguments.list, "recording")
    if not sources:
        arguments.parser.error("give a recording, or a --list of them")
    if arguments.scheduler:
        import logging

        logging.disable()  # Dask logs a traceback for each failure that it also raises
    with progress_bar(lambda: _total_size(sources)) as progress:
        return autofdo_py.read_recordings(
            sources,
            pids=getattr(arguments, "pid", ()),
            comms=getattr(arguments, "comm", ()),
            jobs=arguments.jobs,
            scheduler=arguments.scheduler,
            keep_going=arguments.keep_going,
            progress=progress,
        )


def _total_size(sources: list[str | BinaryIO]) -> int | None:
    from autofdo_py.aggregate.fleet import size_of

    return None if sys.stdin.buffer in sources else sum(map(size_of, sources)) or None


def finish(arguments: argparse.Namespace, conversion: "Conversion") -> None:
    """Write the profiles and say what they hold and how to use them."""
    written = autofdo_py.write_profiles(
        conversion,
        arguments.output,
        arguments.gcc,
        format=arguments.format,
        extensions=not arguments.no_extensions,
    )
    describe(conversion, written, chosen=arguments.gcc is not None)


def describe(conversion: "Conversion", written: list["WrittenProfile"], chosen: bool) -> None:
    """`chosen` is whether the user has had a say in the release."""
    for note in conversion.notes:
        say(note)
    counts, event = conversion.counts, conversion.event
    used = sum(binary.samples for binary in conversion.binaries)
    say(
        f"used {used:,} of {counts.samples[event]:,} {event.name} samples {losses(counts)}"
        + (f"; unreadable recordings: {counts.unreadable:,}" if counts.unreadable else "")
    )
    for profile in written:
        _describe_file(profile, chosen)


def losses(counts: "RecordingCounts") -> str:
    throttled = f"; throttled {counts.throttled:,} times" if counts.throttled else ""
    return f"({counts.lost:,} lost, {counts.unmapped:,} unmapped{throttled})"


def _describe_file(profile: "WrittenProfile", chosen: bool) -> None:
    if profile.gcc and profile.built_by not in (profile.gcc, None):
        how = "as asked" if chosen else "the nearest supported release"
        say(f"built by GCC {profile.built_by}, written for GCC {profile.gcc}, {how}")
    binaries = ", ".join(binary.path for binary in profile.binaries)
    say(f"wrote {profile.path}: {profile.functions:,} functions of {binaries}")
    if profile.gcc:
        say(how_to_rebuild(profile.path, profile.gcc))


def how_to_rebuild(path: "Path", gcc: int) -> str:
    flag = shlex.quote(f"-fauto-profile={path.absolute()}")
    caution = "" if DIALECTS[gcc].survives_cxx_lto else " (for C++, without -flto)"
    return f"rebuild with GCC {gcc}, the same flags and {flag}{caution}"
