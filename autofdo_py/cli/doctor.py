"""The `doctor` command."""

import argparse

import autofdo_py
from autofdo_py.cli.options import add_debug_dir_argument
from autofdo_py.cli.terminal import print_line


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("binaries", nargs="*", metavar="BINARY", help="a program or library to check")
    add("-b", "--binary", action="append", default=[], help="the same; may be repeated")
    add_debug_dir_argument(parser)


def doctor(arguments: argparse.Namespace) -> int:
    """Check what this machine can sample, its GCC, and whether binaries are fit to profile.

    The exit status is 1 if nothing can be sampled or a binary is unfit.
    """
    sections = autofdo_py.diagnose(arguments.binaries + arguments.binary, arguments.debug_dir)
    for title, findings in sections.items():
        print_line(title)
        for finding in findings:
            print_line(f"  {finding.verdict:<7}  {finding.fact}")
            if finding.remedy:
                print_line(f"  {'':<7}  -> {finding.remedy}")
    return int(any(each.verdict == "problem" for found in sections.values() for each in found))
