"""The commands that present one profile: `show` and `report`."""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli.memprof import add_memory_view_arguments
from autofdo_py.cli.options import input_path, positive
from autofdo_py.cli.terminal import print_json, print_line, print_table, say
from autofdo_py.support.errors import AutofdoError

if TYPE_CHECKING:
    from autofdo_py.backends.afdo.profile_file import ProfileFile
    from autofdo_py.report.functions import Breakdown, FunctionCounts
    from autofdo_py.support.text_table import Table

DEFAULT_ROWS = 20


def add_show_arguments(parser: argparse.ArgumentParser) -> None:
    _add_profile_arguments(parser)
    add = parser.add_argument
    add("--function", metavar="NAME",
        help="show only this function, by its mangled, demangled or plain name")  # fmt: skip
    view = parser.add_mutually_exclusive_group().add_argument
    view("--branches", action="store_true", help="rank the conditional branches")
    view("--memory", action="store_true", help="rank the allocations")
    add("--top", type=positive, metavar="N",
        help=f"how many rows to list (default: {DEFAULT_ROWS}, or all in JSON)")  # fmt: skip
    add("--json", action="store_true", help="print JSON")
    add_memory_view_arguments(parser)


def _add_profile_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "profile",
        type=input_path,
        metavar="PROFILE",
        help="a profile from autofdo-py or create_gcov",
    )
    add("--source-dir", action="append", default=[], metavar="FOLDER",
        help="look here first for the source, if it has moved; may be repeated")  # fmt: skip


def show(arguments: argparse.Namespace) -> int:
    """Show a profile's quality and hottest functions, or one function's annotated source."""
    from autofdo_py.profile.name_search import FunctionNameError
    from autofdo_py.profile.names import demangled

    if not arguments.memory and (arguments.stacks or arguments.sort or arguments.wrapper):
        arguments.parser.error("--stacks, --sort and --wrapper need --memory")
    try:
        if arguments.memory:
            _show_memory(arguments)
            return 0
        file = autofdo_py.read_profile(arguments.profile)
        if arguments.branches:
            _show_branches(file, arguments)
        elif arguments.function is None:
            _show_summary(file, arguments)
        elif file.memory and not file.profile.functions:
            _show_memory(arguments)
        else:
            _show_function(file, arguments)
    except FunctionNameError as error:
        for name in error.candidates[: arguments.top or DEFAULT_ROWS]:
            say(f"candidate: {name}" + (f"  {demangled(name)}" if demangled(name) != name else ""))
        raise
    return 0


def _show_summary(file: "ProfileFile", arguments: argparse.Namespace) -> None:
    from autofdo_py.memprof import views as memory_views
    from autofdo_py.report import as_written, functions, quality
    from autofdo_py.report.functions import Breakdown

    # Before the breakdown takes the floors out.
    written = as_written.as_json(file, arguments.top) if arguments.json else None
    breakdown = Breakdown(file)
    judged, only_memory = quality.assess(breakdown), None if breakdown.ranked else file.memory
    if written:
        hottest = [breakdown.row_json(each) for each in breakdown.ranked[: arguments.top]]
        contexts = memory_views.as_json(only_memory, arguments.top) if only_memory else {}
        print_json(quality.as_json(file, judged) | {"hottest": hottest} | written | contexts)
        return
    top = arguments.top or DEFAULT_ROWS
    shown = [*functions.as_tables(breakdown, top, quality.as_lines(breakdown, judged))]
    if only_memory:
        shown += memory_views.as_tables(only_memory, top)
    _print_tables(shown)


def _show_function(file: "ProfileFile", arguments: argparse.Namespace) -> None:
    from autofdo_py.report import listing
    from autofdo_py.report.functions import Breakdown
    from autofdo_py.report.sources import SourceFinder

    finder, breakdown = SourceFinder(arguments.source_dir), Breakdown(file)
    lister = listing.Lister(breakdown, finder)
    listings = [lister.list_function(each) for each in _chosen(breakdown, arguments)]
    if arguments.json:
        print_json({"functions": [listing.as_json(breakdown, each) for each in listings]})
    else:
        top = arguments.top or DEFAULT_ROWS
        _print_tables(t for each in listings for t in listing.as_tables(breakdown, each, top))


def _show_branches(file: "ProfileFile", arguments: argparse.Namespace) -> None:
    from autofdo_py.report import branches
    from autofdo_py.report.functions import Breakdown

    breakdown = Breakdown(file)
    if not breakdown.branches:
        raise AutofdoError(
            f"{arguments.profile} has no branch profile; make it again with --branches"
        )
    ranked = branches.ranked_branches(breakdown.branches)
    if arguments.function is not None:
        name = _chosen(breakdown, arguments)[0].name
        ranked = [each for each in ranked if branches.is_within(each[0], name)]
    if arguments.json:
        print_json(branches.as_json(breakdown, ranked[: arguments.top]))
    else:
        _print_tables([branches.as_table(breakdown, ranked, arguments.top or DEFAULT_ROWS)])


def _show_memory(arguments: argparse.Namespace) -> None:
    from autofdo_py.memprof import views
    from autofdo_py.memprof.formats.afdo_file import read_memory_table
    from autofdo_py.memprof.sites import allocations_of

    table, function = read_memory_table(arguments.profile), arguments.function
    memory = (
        table.profile() if function is None else allocations_of(table, function, arguments.wrapper)
    )
    how = {"order": arguments.sort or "bytes", "wrappers": arguments.wrapper}
    if arguments.json:
        print_json(views.as_json(memory, arguments.top, **how))
    else:
        top = arguments.top or DEFAULT_ROWS
        _print_tables(views.as_tables(memory, top, stacks=arguments.stacks, **how))


def _chosen(breakdown: "Breakdown", arguments: argparse.Namespace) -> list["FunctionCounts"]:
    """More than one only for static functions of one name."""
    from autofdo_py.profile.name_search import resolve

    name = resolve(arguments.function, list(dict.fromkeys(f.name for f in breakdown.ranked)))
    return [function for function in breakdown.ranked if function.name == name]


def _print_tables(tables: Iterable["Table"]) -> None:
    for number, (heading, header, rows) in enumerate(tables):
        if number:
            print_line()
        for line in heading:
            print_line(line)
        if heading and rows:
            print_line()
        if rows:
            print_table(header, rows)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    _add_profile_arguments(parser)
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE",
        help="the page to write (default: %(default)s)")  # fmt: skip


def report(arguments: argparse.Namespace) -> int:
    """Write a profile as one HTML page, with a flame graph and annotated source."""
    with_source = autofdo_py.write_report(
        arguments.profile, arguments.output, source_dirs=arguments.source_dir
    )
    held = f"the source text of {with_source:,} function{'s' * (with_source != 1)}"
    say(f"wrote {arguments.output}, which holds {held if with_source else 'no source text'}")
    return 0
