"""The commands that read perf recordings: `offline`, `system` and `inspect`."""

import argparse
import sys
from typing import TYPE_CHECKING, BinaryIO

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import add_list_argument, listed_names, positive
from autofdo_py.cli.terminal import print_json, print_line, print_table, progress_bar, say
from autofdo_py.support.errors import AutofdoError

if TYPE_CHECKING:
    from collections import Counter

    from autofdo_py import Module, RecordingCounts


def add_offline_arguments(parser: argparse.ArgumentParser) -> None:
    _add_recording_arguments(parser)
    converting.add_conversion_arguments(parser)


def offline(arguments: argparse.Namespace) -> int:
    """Convert perf recordings of a program into a profile."""
    _convert_recordings(arguments)
    return 0


def add_system_arguments(parser: argparse.ArgumentParser) -> None:
    _add_recording_arguments(parser)
    converting.add_conversion_arguments(parser, "list the binaries by their share of samples")
    add = parser.add_argument
    add("--all", action="store_true", help="convert every binary that has debug information")
    add("--pid", action="append", default=[], type=positive,
        help="count only this process; may be repeated")  # fmt: skip
    add("--comm", action="append", default=[], metavar="NAME",
        help="count only processes of this name; may be repeated")  # fmt: skip


def system(arguments: argparse.Namespace) -> int:
    """Convert whole-machine recordings, or list the binaries in them."""
    if arguments.all and arguments.binary:
        arguments.parser.error("give either --all or -b")
    if arguments.all or arguments.binary:
        _convert_recordings(arguments, include_system=True)
        return 0
    if converting.has_output(arguments):
        arguments.parser.error("-o needs -b or --all, to say what the profile is of")

    counts = _read(arguments)
    samples = autofdo_py.module_samples(counts, arguments.event)
    if not samples:
        raise AutofdoError("the recording has no samples in any file; check --pid and --comm")
    _print_binaries(samples)
    for warning in counts.warnings:
        say(warning)
    say("no profile written; choose binaries with -b, or use --all")
    return 0


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", metavar="PERF_DATA",
        help="a recording, a file from --counts, or - for standard input")  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print JSON, with build ids")


def inspect(arguments: argparse.Namespace) -> int:
    """Say what a perf recording or a counts file holds."""
    from dataclasses import asdict

    summary = autofdo_py.inspect_recording(recording_source(arguments.recording))
    for warning in summary.warnings:
        say(warning)
    if isinstance(summary, autofdo_py.RecordingCounts):
        _print_counts(summary, arguments.json)
        return 0
    fields = asdict(summary)
    sums = {key: hex(value) for key, value in fields.items() if key.endswith("_sum")}
    if arguments.json:
        print_json(fields | sums)  # as text, since many JSON readers lose digits past 2^53
        return 0
    totals = {key: n for key, n in fields.items() if isinstance(n, int) and key not in sums}
    print_table(("count", "of"), [(f"{n:,}", key.replace("_", " ")) for key, n in totals.items()])
    print_line()
    print_table(
        ("samples", "rate", "event"),
        [
            (
                f"{e.samples:,}",
                f"{e.frequency:,} Hz" if e.frequency else f"1 in {e.period or 1:,}",
                e.name,
            )
            for e in summary.events
        ],
    )
    return 0


def _print_counts(counts: "RecordingCounts", as_json: bool) -> None:
    totals = {"samples": counts.samples.total()}
    totals |= {key: getattr(counts, key) for key in ("lost", "unmapped", "anonymous", "throttled")}
    events = counts.samples.most_common()
    if as_json:
        listed = {
            "events": [{"name": e.name, "kind": e.kind.value, "samples": n} for e, n in events],
            "binaries": [
                {"path": m.path, "build_id": m.build_id and m.build_id.hex(),
                 "event": e.name, "samples": each.samples}
                for (m, e), each in counts.modules.items()
            ],
        }  # fmt: skip
        print_json({**totals, **listed, "warnings": counts.warnings})
        return
    print_table(("count", "of"), [(f"{n:,}", key) for key, n in totals.items()])
    print_line()
    print_table(("samples", "kind", "event"), [(f"{n:,}", e.kind.value, e.name) for e, n in events])
    print_line()
    _print_binaries(autofdo_py.module_samples(counts))


def _print_binaries(samples: "Counter[Module]") -> None:
    rows = [
        (f"{n / samples.total():.1%}", f"{n:,}", (module.build_id or b"").hex()[:12], module.path)
        for module, n in sorted(samples.items(), key=lambda item: (-item[1], repr(item[0])))
    ]
    print_table(("share", "samples", "build id", "binary"), rows)


def _add_recording_arguments(parser: argparse.ArgumentParser) -> None:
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


def _convert_recordings(arguments: argparse.Namespace, include_system: bool = False) -> None:
    """All that `offline` does, and `system` once it has binaries."""
    from dataclasses import replace

    converter = converting.prepare(arguments, include_system)
    memory, notes = None, list[str]()
    if arguments.memprof:
        imported = autofdo_py.read_memory_profile(
            arguments.memprof, arguments.binary, arguments.debug_dir
        )
        memory, notes = imported.memory, imported.notes
    conversion = converter.convert(_read(arguments))
    converting.finish(arguments, replace(conversion, memory=memory, notes=conversion.notes + notes))


def _read(arguments: argparse.Namespace) -> "RecordingCounts":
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
