"""Print all counts of a profile, as dump_gcov does."""

import argparse

import autofdo_py
from autofdo_py.cli.dropins import flags
from autofdo_py.cli.terminal import print_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", metavar="PROFILE", help="a profile of any file version")
    flags.add_shared_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    dump(arguments.profile, arguments.demangle_symbol_names)
    return 0


def dump(path: str, demangle: bool) -> None:
    from autofdo_py.report.dump import dump_lines

    for line in dump_lines(autofdo_py.read_profile(path).profile, demangle):
        print_line(line)
