"""What the commands that take recordings share: their options, and reading them."""

import argparse
import sys
from typing import TYPE_CHECKING, BinaryIO

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import add_list_argument, listed_names
from autofdo_py.cli.terminal import progress_bar

if TYPE_CHECKING:
    from autofdo_py import RecordingCounts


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


def convert_recordings(arguments: argparse.Namespace, include_system: bool = False) -> None:
    """All that `offline` does, and `system` once it has binaries."""
    from dataclasses import replace

    converter = converting.prepare(arguments, include_system)
    memory, notes = None, list[str]()
    if arguments.memprof:
        imported = autofdo_py.read_memory_profile(
            arguments.memprof, arguments.binary, arguments.debug_dir
        )
        memory, notes = imported.memory, imported.notes
    conversion = converter.convert(read(arguments))
    converting.finish(arguments, replace(conversion, memory=memory, notes=conversion.notes + notes))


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
    from autofdo_py.samples.perf_data import size_of

    return None if sys.stdin.buffer in sources else sum(map(size_of, sources)) or None
