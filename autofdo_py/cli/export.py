"""Make a profile from the daemon's store, or list what the store holds.

Other builds of a named program are sought in --debug-dir and on debuginfod servers, and merged in.
"""

import argparse
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.terminal import print_json, print_table, say
from autofdo_py.daemon.quantities import format_time, parse_time

if TYPE_CHECKING:
    from autofdo_py import StoredBuild


def _time(text: str) -> float:
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", action="append", required=True, metavar="FOLDER",
        help="a daemon's store, or a copy of one; may be repeated")  # fmt: skip
    add("--since", type=_time, metavar="TIME",
        help="an age such as 7d, or a time such as 2026-03-01T14:00 (default: all)")  # fmt: skip
    add("--until", type=_time, metavar="TIME", help="the end of the span (default: now)")
    converting.add_conversion_arguments(parser, "list the stored builds")
    add("--event", metavar="NAME", help="the stored event to use (default: the most telling)")
    add("--counts", metavar="FILE",
        help="write address counts for `offline` instead of a profile; needs no -b")  # fmt: skip
    add("--json", action="store_true", help="print the list as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.support.output_files import is_folder

    names_output = converting.has_output(arguments)
    if names_output and not arguments.binary:
        arguments.parser.error("-o needs -b, to say what the profile is of")
    if arguments.json and (arguments.binary or arguments.counts):
        arguments.parser.error("--json is for the list, so it cannot go with -b or --counts")
    catalogue = autofdo_py.Catalogue(arguments.store, arguments.since, arguments.until)
    if arguments.counts:
        autofdo_py.check_counts_output(arguments.counts)
        counts = autofdo_py.stored_counts(catalogue, arguments.binary)
        autofdo_py.write_counts(counts, arguments.counts)
        samples = sum(each.samples for each in counts.modules.values())
        say(f"wrote {arguments.counts}: {samples:,} samples; convert it with autofdo-py offline")
    elif not arguments.binary:
        _list(catalogue.builds(), arguments.json)
    if arguments.binary and (names_output or not arguments.counts):
        converting.check_output(arguments)
        export = autofdo_py.export_profiles(
            catalogue,
            arguments.binary,
            debug_dirs=arguments.debug_dir,
            event=arguments.event,
            allow_thin=arguments.allow_thin,
            branches=arguments.branches,
            combined=not is_folder(arguments.output),
            jobs=arguments.jobs,
        )
        converting.finish(arguments, export.conversion)
    return 0


def _list(builds: list["StoredBuild"], as_json: bool) -> None:
    from autofdo_py.binary.identity import short_id

    if as_json:
        print_json([_as_json(build) for build in builds])
        return
    total = max(sum(build.samples for build in builds), 1)
    rows = [
        (f"{b.samples / total:.1%}", f"{b.samples:,}", short_id(b.identity),
         format_time(b.first), format_time(b.last), b.path)
        for b in builds
    ]  # fmt: skip
    print_table(("share", "samples", "build id", "first", "last", "binary"), rows)
    say("no profile written; choose binaries with -b")


def _as_json(build: "StoredBuild") -> dict[str, object]:
    return {
        "id": build.identity.hex(),
        "samples": build.samples,
        "first": build.first,
        "last": build.last,
        "paths": sorted(build.samples_by_path),
    }
