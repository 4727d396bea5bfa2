"""The `check` command."""

import argparse
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.check import DEFAULT_THRESHOLD
from autofdo_py.cli.options import add_debug_dir_argument, add_jobs_argument, input_path, share
from autofdo_py.cli.terminal import print_json, print_line, print_table

if TYPE_CHECKING:
    from autofdo_py import BinaryUsage, HotFunction

_CANNOT_TELL = 2
_STATUS = {"good": 0, "not used": 1, "stale": 1, "other program": 1, "unknown": _CANNOT_TELL}
_USAGES = {
    "used": "built with this profile, by the {via} route, in {n:,} of {sources:,} source files",
    "unknown": "cannot tell which profile it was built with",
    "other profile": "built with another profile, by the {via} route",
    "link only": "linked with a profile, but not compiled with one",
    "not used": "built without a profile",
}


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(failure_status=_CANNOT_TELL)
    add = parser.add_argument
    add("profile", type=input_path, metavar="PROFILE", help="the profile that the build was given")
    add("-b", "--binary", action="append", required=True,
        help="a program or library that was built with it and -g; may be repeated")  # fmt: skip
    add("--threshold", type=share, default=DEFAULT_THRESHOLD, metavar="SHARE",
        help="the least share of the counts that must apply (default: %(default)s)")  # fmt: skip
    add_debug_dir_argument(parser)
    add_jobs_argument(parser)
    add("--json", action="store_true", help="print JSON")


def check(arguments: argparse.Namespace) -> int:
    """Say whether a binary was built with a profile, and whether that has gone stale.

    Nothing is run. The exit status is 0 if all is well, 1 if the profile was not used or is stale,
    and 2 if that cannot be told.
    """
    from dataclasses import asdict

    result = autofdo_py.check_profile(
        arguments.profile,
        arguments.binary,
        threshold=arguments.threshold,
        debug_dirs=arguments.debug_dir,
        jobs=arguments.jobs,
    )
    if arguments.json:
        binaries = [asdict(each) | {"usage": each.usage.value} for each in result.binaries]
        print_json(asdict(result) | {"binaries": binaries})
        return _STATUS[result.verdict]
    for binary in result.binaries:
        print_line(f"{binary.path}: {_describe(binary, result.verdict == 'good')}")
    if result.matched_share is not None:
        text = f"{result.matched_share:.1%} of the counts match the source"
        if not text.startswith(f"{result.applied_share:.1%}"):
            text += f", and {result.applied_share:.1%} apply to this build"
        print_line(text)
    if result.unchecked_share:
        print_line(f"that leaves out the {result.unchecked_share:.1%} which are of other binaries")
    if result.functions and result.verdict != "other program":
        _print_functions(result.functions, is_used=result.verdict != "not used")
    verdict = "partly used" if result.is_partly_used else result.verdict
    print_line(f"{verdict.capitalize()}: {result.reason}.")
    if result.remedy:
        print_line(f"Remedy: {result.remedy}.")
    return _STATUS[result.verdict]


def _describe(binary: "BinaryUsage", is_good: bool) -> str:
    numbers = {"n": binary.sources_with_profile, "sources": binary.sources}
    text = _USAGES[binary.usage.value].format(via=binary.via, **numbers)
    is_rest_skipped = binary.via == "gcda" and 0 < binary.sources_with_profile < binary.sources
    return text + " (it skips those without samples)" * (is_good and is_rest_skipped)


def _print_functions(functions: list["HotFunction"], is_used: bool) -> None:
    """One table for each remedy."""
    from autofdo_py.profile.names import demangled

    def name(function: "HotFunction") -> str:
        return ", now ".join(map(demangled, filter(None, (function.name, function.successor))))

    for remedy in dict.fromkeys(function.remedy for function in functions):
        print_line()
        rows = [(f"{f.share:.1%}", f.state, name(f)) for f in functions if f.remedy == remedy]
        print_table(("share", "state", "hot function"), rows)
        matched = "These were matched" + ", and need nothing" * is_used
        print_line(f"For these, {remedy}." if remedy else f"{matched}.")
    print_line()
