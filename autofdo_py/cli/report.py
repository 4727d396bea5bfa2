"""Write a profile as one HTML page, with a flame graph and annotated source."""

import argparse

import autofdo_py
from autofdo_py.cli.show import add_profile_arguments
from autofdo_py.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_profile_arguments(parser)
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE",
        help="the page to write (default: %(default)s)")  # fmt: skip


def execute(arguments: argparse.Namespace) -> int:
    with_source = autofdo_py.write_report(
        arguments.profile, arguments.output, source_dirs=arguments.source_dir
    )
    held = f"the source text of {with_source:,} function{'s' * (with_source != 1)}"
    say(f"wrote {arguments.output}, which holds {held if with_source else 'no source text'}")
    return 0
