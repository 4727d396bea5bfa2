"""The `flags` command."""

import argparse

import autofdo_py
from autofdo_py.cli.options import input_path
from autofdo_py.cli.terminal import print_line, say


def add_flags_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("profile", type=input_path, metavar="PROFILE", help="a profile, written for any release")
    add("--cc", metavar="COMPILER", help="the GCC of the build (default: $CC, or else gcc)")
    add("--via", choices=("auto", "gcda", "afdo"), default="auto",
        help="-fprofile-use, or -fauto-profile (default: gcda, if it can be had)")  # fmt: skip
    add("--keep-gcda", metavar="FOLDER",
        help="have the build leave its .gcda files here, for -fprofile-use=FOLDER")  # fmt: skip


def flags(arguments: argparse.Namespace) -> int:
    """Print the compiler flags that apply a profile, for CFLAGS and CXXFLAGS."""
    result = autofdo_py.build_flags(
        arguments.profile, arguments.cc, arguments.via, arguments.keep_gcda
    )
    for note in result.notes:
        say(note)
    print_line(" ".join(result.words))
    return 0
