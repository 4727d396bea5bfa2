"""Convert perf recordings of a program into a profile."""

import argparse

from autofdo_py.cli import converting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    converting.add_recording_arguments(parser)
    converting.add_conversion_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    converting.convert_recordings(arguments)
    return 0
