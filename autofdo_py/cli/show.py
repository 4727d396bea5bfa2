"""List the hottest functions of a profile, or all its counts."""

import argparse

import autofdo_py
from autofdo_py.cli.options import positive
from autofdo_py.cli.terminal import print_json, print_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", metavar="PROFILE", help="a profile from autofdo-py or create_gcov")
    add("--top", type=positive, default=20, metavar="N",
        help="how many functions to list (default: %(default)s)")  # fmt: skip
    view = parser.add_mutually_exclusive_group().add_argument
    view("--function", metavar="NAME", help="print this function's counts, by line offset")
    view("--json", action="store_true", help="print the whole profile as JSON")


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.report import views

    file = autofdo_py.read_profile(arguments.profile)
    if arguments.json:
        print_json(views.as_json(file))
    elif arguments.function is not None:
        for line in views.function_listing(file.profile, arguments.function):
            print(printable(line))
    else:
        print(views.headline(file))
        rows = views.function_rows(file.profile)[: arguments.top]
        print_table(("share", "total", "entries", "function"), rows)
    return 0
