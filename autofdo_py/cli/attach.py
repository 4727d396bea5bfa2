"""Sample a running process and write its profile.

All its threads and descendants are sampled, until the duration is over, it ends, or Ctrl-C.
"""

import argparse
import math
from contextlib import suppress

import autofdo_py
from autofdo_py.cli import sampling
from autofdo_py.cli.options import positive
from autofdo_py.cli.terminal import say


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("process", type=positive, metavar="PID", help="the process to sample")
    add("-d", "--duration", type=_seconds, default=math.inf, metavar="SECONDS",
        help="how long to sample (default: until the process ends, or Ctrl-C)")  # fmt: skip
    sampling.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.conversion.running_files import RunningFiles
    from autofdo_py.live import process_tree

    pid, seconds = arguments.process, arguments.duration
    until = "until it ends, or Ctrl-C" if seconds == math.inf else f"for {seconds:g} seconds"
    with RunningFiles(process_tree(pid)) as files:
        outputs = sampling.Outputs(arguments)
        for binary in arguments.binary:
            files.check(binary)
        counts = autofdo_py.sample_process(
            pid,
            seconds,
            on_start=lambda source: say(f"sampling process {pid} {until} ({source.description})"),
            **sampling.options(arguments),
        )
        if arguments.binary:
            outputs.write(counts)
        else:
            outputs.write(counts, relocate=files.relocate)
    return 0
