"""Sample a running process and write its profile.

All its threads and descendants are sampled, until the duration is over, it ends, or Ctrl-C.
"""

import argparse
import math

import autofdo_py
from autofdo_py.cli import sampling
from autofdo_py.cli.options import positive, seconds
from autofdo_py.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("process", type=positive, metavar="PID", help="the process to sample")
    add("-d", "--duration", type=seconds, default=math.inf, metavar="SECONDS",
        help="how long to sample (default: until the process ends, or Ctrl-C)")  # fmt: skip
    sampling.add_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.matching.running_files import RunningFiles
    from autofdo_py.samples.live import process_tree

    pid, duration = arguments.process, arguments.duration
    until = "until it ends, or Ctrl-C" if duration == math.inf else f"for {duration:g} seconds"
    with RunningFiles(process_tree(pid)) as files:
        outputs = sampling.Outputs(arguments)
        for binary in arguments.binary:
            files.check(binary)
        counts = autofdo_py.sample_process(
            pid,
            duration,
            on_start=lambda source: say(f"sampling process {pid} {until} ({source.description})"),
            **sampling.options(arguments),
        )
        if arguments.binary:
            outputs.write(counts)
        else:
            outputs.write(counts, relocate=files.relocate)
    return 0
