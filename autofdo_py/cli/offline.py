"""Convert perf recordings of a program into a profile."""

import argparse

from autofdo_py.cli import converting, recordings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recordings.add_recording_arguments(parser)
    converting.add_conversion_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    recordings.convert_recordings(arguments)
    return 0
