"""Compare two profiles, and list the functions that moved most.

The exit status is 1 if they overlap less than --threshold, and 2 for an error.
"""

import argparse
from contextlib import suppress

import autofdo_py
from autofdo_py.cli.options import positive
from autofdo_py.cli.terminal import print_json, print_line, print_table, say


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.9 or 90%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(failure_status=2)
    add = parser.add_argument
    add("first", metavar="A", help="a profile, such as the one in use")
    add("second", metavar="B", help="another, such as a fresh one")
    add("--threshold", type=_share, default=0.0, metavar="SHARE",
        help="the least overlap that passes, such as 0.9 or 90%% (default: any)")  # fmt: skip
    add("--top", type=positive, default=20, metavar="N",
        help="how many functions to list (default: %(default)s)")  # fmt: skip
    add("--json", action="store_true", help="print the overlap and all that moved as JSON")


def execute(arguments: argparse.Namespace) -> int:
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
