"""Add profiles up, with their extensions.

Those of create_gcov are taken too. If the units of the counts differ or are unknown, the inputs
are first brought to equal totals.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli.options import add_gcc_argument, add_list_argument, listed_names, output_path
from autofdo_py.cli.summary import how_to_rebuild
from autofdo_py.cli.terminal import say

if TYPE_CHECKING:
    from autofdo_py import Merged


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="PROFILE", help="profiles from autofdo-py or create_gcov")
    add_list_argument(parser, "profiles")
    add("-o", "--output", required=True, type=output_path, metavar="FILE",
        help="the profile to write, which may be one of the inputs")  # fmt: skip
    add("--weights", nargs="+", default=[], metavar="W",
        help="a factor for each profile, in order, with spaces or commas between")  # fmt: skip
    add_gcc_argument(parser, "the newest that an input is for")
    add("--no-extensions", action="store_true", help="write only the part that GCC reads")


def execute(arguments: argparse.Namespace) -> int:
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
    )
    describe(merged, arguments.output, len(paths))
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


def describe(merged: "Merged", output: str, inputs: int) -> None:
    for note in merged.notes:
        say(note)
    profiles = "one profile" if inputs == 1 else f"{inputs:,} profiles"
    say(f"wrote {output}: {len(merged.file.profile.counted):,} functions of {profiles}")
    if merged.file.metadata:
        say(how_to_rebuild(Path(output), merged.file.metadata.gcc))
