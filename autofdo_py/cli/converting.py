"""The options and the closing summary that the converting commands share."""

import argparse
import codecs
import os
import shlex
import sys
from typing import TYPE_CHECKING, BinaryIO

import autofdo_py
from autofdo_py.cli.terminal import progress_bar, say
from autofdo_py.errors import AutofdoError
from autofdo_py.formats.gcc_releases import DIALECTS

if TYPE_CHECKING:
    from autofdo_py import Conversion, Converter, RecordingCounts, WrittenProfile


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_conversion_arguments(
    parser: argparse.ArgumentParser, without_binary: str | None = None
) -> None:
    add = parser.add_argument
    add("-b", "--binary", action="append", default=[], required=without_binary is None,
        help="a profiled program or library, built with -g, or its debug file; may be repeated"
        + (f" (default: {without_binary})" if without_binary else ""))  # fmt: skip
    add("-o", "--output", default="fbdata.afdo", metavar="FILE",
        help="the profile to write, or FOLDER/ for one per binary "
        "(default: %(default)s)")  # fmt: skip
    add("--gcc", type=int, choices=DIALECTS, metavar="RELEASE",
        help=f"the GCC that will read the profile, {min(DIALECTS)} to {max(DIALECTS)} "
        "(default: the one that built the binary)")  # fmt: skip
    add("--debug-dir", action="append", default=[], metavar="FOLDER",
        help="also look here for debug files; may be repeated")  # fmt: skip
    add("--allow-thin", action="store_true", help="write a profile even from very few samples")
    add("-j", "--jobs", type=positive, metavar="N",
        help="the most processes to work in (default: the usable CPUs, up to 8)")  # fmt: skip


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recordings", nargs="*", metavar="PERF_DATA",
        help="files or folders from perf record, files from --counts, "
        "or - for standard input")  # fmt: skip
    add("--list", action="append", default=[], metavar="FILE",
        help="a file that names recordings, one a line, or - for standard input")  # fmt: skip
    add("--keep-going", action="store_true", help="skip recordings that cannot be read")
    add("--scheduler", metavar="ADDRESS", help="count the recordings on this Dask cluster")
    add("--event", metavar="NAME", help="the recorded event to use (default: the most telling)")


def recording_source(name: str) -> str | BinaryIO:
    return sys.stdin.buffer if name == "-" else name


def has_output(arguments: argparse.Namespace) -> bool:
    """Whether -o was given."""
    return arguments.output is not arguments.parser.get_default("output")


def prepare(arguments: argparse.Namespace, include_system: bool = False) -> "Converter":
    """Check the binaries and the output, before the long part begins."""
    converter = autofdo_py.Converter(
        arguments.binary,
        include_system=include_system,
        debug_dirs=arguments.debug_dir,
        event=getattr(arguments, "event", None),
        allow_thin=arguments.allow_thin,
        jobs=arguments.jobs,
    )
    autofdo_py.check_output(arguments.output)
    if autofdo_py.is_counts_file(arguments.output):
        raise AutofdoError(f"the output {arguments.output} holds counts; choose another with -o")
    return converter


def read(arguments: argparse.Namespace) -> "RecordingCounts":
    sources = [*map(recording_source, arguments.recordings)]
    sources += [name for path in arguments.list for name in _listed_names(path)]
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


def _listed_names(path: str) -> list[str]:
    from pathlib import Path

    try:
        text = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise AutofdoError(f"cannot read the list {path}: {error.strerror}") from error
    if b"\0" in text:
        raise AutofdoError(f"the list {path} has NUL bytes; it must be UTF-8 text, one path a line")
    lines = map(bytes.strip, text.removeprefix(codecs.BOM_UTF8).splitlines())
    if not (names := [os.fsdecode(line) for line in lines if line]):
        raise AutofdoError(f"the list {path} names no recording")
    return names


def _total_size(sources: list[str | BinaryIO]) -> int | None:
    from autofdo_py.aggregate.fleet import size_of

    return None if sys.stdin.buffer in sources else sum(map(size_of, sources)) or None


def finish(arguments: argparse.Namespace, conversion: "Conversion") -> None:
    """Write the profiles and say what they hold and how to use them."""
    written = autofdo_py.write_profiles(conversion, arguments.output, arguments.gcc)
    for note in conversion.notes:
        say(note)
    counts, event = conversion.counts, conversion.event
    used = sum(binary.samples for binary in conversion.binaries)
    say(
        f"used {used:,} of {counts.samples[event]:,} {event.name} samples {losses(counts)}"
        + (f"; unreadable recordings: {counts.unreadable:,}" if counts.unreadable else "")
    )
    for profile in written:
        _describe(profile, chosen=arguments.gcc is not None)


def losses(counts: "RecordingCounts") -> str:
    throttled = f"; throttled {counts.throttled:,} times" if counts.throttled else ""
    return f"({counts.lost:,} lost, {counts.unmapped:,} unmapped{throttled})"


def _describe(profile: "WrittenProfile", chosen: bool) -> None:
    if profile.built_by not in (profile.gcc, None):
        how = "as asked" if chosen else "the nearest supported release"
        say(f"built by GCC {profile.built_by}, written for GCC {profile.gcc}, {how}")
    binaries = ", ".join(binary.path for binary in profile.binaries)
    say(f"wrote {profile.path}: {profile.functions:,} functions of {binaries}")
    flag = shlex.quote(f"-fauto-profile={profile.path.absolute()}")
    caution = "" if DIALECTS[profile.gcc].survives_cxx_lto else " (for C++, without -flto)"
    say(f"rebuild with GCC {profile.gcc}, the same flags and {flag}{caution}")
