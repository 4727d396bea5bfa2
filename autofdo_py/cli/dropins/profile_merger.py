"""Merge profiles, with the flags of profile_merger.

Like the original, and unlike `merge`, it adds create_gcov's profiles to each other as they are.
"""

import argparse

import autofdo_py
from autofdo_py.cli import merge
from autofdo_py.cli.dropins import dump_gcov, flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="PROFILE", help="profiles of one file version")
    add("--output_file", default="fbdata.afdo", metavar="FILE",
        help="the profile to write (default: %(default)s)")  # fmt: skip
    flags.add_shared_arguments(parser, "that of the inputs")


def execute(arguments: argparse.Namespace) -> int:
    output = arguments.output_file
    merged = autofdo_py.merge_profiles(
        arguments.inputs,
        output,
        version=arguments.gcov_version,
        add_unlabelled=True,
        allow_empty=True,
    )
    merge.describe(merged, output, len(arguments.inputs))
    if arguments.debug_dump:
        dump_gcov.dump(output, arguments.demangle_symbol_names)
    return 0
