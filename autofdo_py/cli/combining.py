"""The commands that take several profiles: `merge` and `diff`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli.converting import how_to_rebuild
from autofdo_py.cli.options import (
    add_debug_dir_argument,
    add_gcc_argument,
    add_jobs_argument,
    add_list_argument,
    listed_names,
    output_path,
    positive,
    share,
)
from autofdo_py.cli.terminal import print_json, print_line, print_table, say

if TYPE_CHECKING:
    from autofdo_py import Merged


def add_merge_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="PROFILE", help="profiles from autofdo-py or create_gcov")
    add_list_argument(parser, "profiles")
    add("-o", "--output", required=True, type=output_path, metavar="FILE",
        help="the profile to write, which may be one of the inputs")  # fmt: skip
    add("--weights", nargs="+", default=[], metavar="W",
        help="a factor for each profile, in order, with spaces or commas between")  # fmt: skip
    add("-b", "--binary", action="append", default=[],
        help="rewrite the profiles for the source of this build, which has -g and need not have "
        "run; may be repeated")  # fmt: skip
    add_debug_dir_argument(parser)
    add_jobs_argument(parser)
    add_gcc_argument(parser, "the one that built -b, or the newest that an input is for")
    add("--no-extensions", action="store_true", help="write only the part that GCC reads")


def merge(arguments: argparse.Namespace) -> int:
    """Add profiles up, or rewrite them for changed source.

    Those of create_gcov are taken too. If the units of the counts differ or are unknown, the inputs
    are first brought to equal totals.
    """
    weights, after_weights = _leading_numbers(arguments.weights)
    if arguments.weights and not weights:
        arguments.parser.error(f"--weights takes numbers, and not {arguments.weights[0]!r}")
    paths = [*arguments.inputs, *after_weights, *listed_names(arguments.list, "profile")]
    if not paths:
        arguments.parser.error("give profiles, or a --list of them")
    merged = autofdo_py.merge_profiles(
        paths,
        arguments.output,
        weights=weights or None,
        gcc=arguments.gcc,
        extensions=not arguments.no_extensions,
        binaries=arguments.binary,
        debug_dirs=arguments.debug_dir,
        jobs=arguments.jobs,
    )
    describe_merged(merged, arguments.output, len(paths), not arguments.no_extensions)
    return 0


def _leading_numbers(words: list[str]) -> tuple[list[float], list[str]]:
    """argparse hands --weights the profiles that follow it too."""
    numbers: list[float] = []
    for position, word in enumerate(words):
        try:
            numbers += [float(part) for part in word.rstrip(",").split(",")]
        except ValueError:
            return numbers, words[position:]
    return numbers, []


def describe_merged(merged: "Merged", output: str, inputs: int, extensions: bool = True) -> None:
    for note in merged.notes:
        say(note)
    profiles = "one profile" if inputs == 1 else f"{inputs:,} profiles"
    say(f"wrote {output}: {len(merged.file.profile.counted):,} functions of {profiles}")
    if (file := merged.file).metadata:
        is_measured = extensions and file.measured is not None
        sources = [file.measured or file.profile]
        say(how_to_rebuild(Path(output), file.metadata.gcc, sources, is_measured))


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(failure_status=2)
    add = parser.add_argument
    add("first", metavar="A", help="a profile, such as the one in use")
    add("second", metavar="B", help="another, such as a fresh one")
    add("--threshold", type=share, default=0.0, metavar="SHARE",
        help="the least overlap that passes, such as 0.9 or 90%% (default: any)")  # fmt: skip
    add("--top", type=positive, default=20, metavar="N",
        help="how many functions to list (default: %(default)s)")  # fmt: skip
    add("--json", action="store_true", help="print the overlap and all that moved as JSON")


def diff(arguments: argparse.Namespace) -> int:
    """Compare two profiles, and list the functions that moved most.

    The exit status is 1 if they overlap less than --threshold, and 2 for an error.
    """
    from autofdo_py.profile.names import demangled

    difference = autofdo_py.compare_profiles(arguments.first, arguments.second)
    if arguments.json:
        functions = [each._asdict() for each in difference.functions]
        print_json({"overlap": difference.overlap, "functions": functions})
    else:
        print_line(f"overlap {difference.overlap:.2%}")
        rows = [
            (f"{moved:.2%}", f"{first:.2%}", f"{second:.2%}", demangled(name))
            for name, first, second, moved in difference.functions[: arguments.top]
        ]
        if rows:
            print_table(("moved", "in A", "in B", "function"), rows)
    if difference.overlap < arguments.threshold:
        say(f"the overlap is below the threshold of {arguments.threshold:.2%}")
        return 1
    return 0
