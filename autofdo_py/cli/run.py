"""Run a command, sample it and write its profile.

The command's streams and exit status pass through. A failure of autofdo-py itself gives 125.
"""

import argparse

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.terminal import say
from autofdo_py.errors import AutofdoError

OWN_FAILURE = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(failure_status=OWN_FAILURE)
    converting.add_conversion_arguments(
        parser, "the sampled binaries that have debug information, apart from the system's"
    )
    add_sampling_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")


def add_source_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pmu",
        choices=("auto", "lbr", "brbe", "spe", "cycles", "timer"),
        default="auto",
        help="what to sample (default: the best that this machine has)",
    )


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_argument(parser)
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("--frequency", type=converting.positive, metavar="HZ", help="samples a second on each CPU")
    rate("--period", type=converting.positive, metavar="N", help="events between samples")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        arguments.parser.error("give the command to run after --")
    converter = converting.prepare(arguments)
    try:
        ran = autofdo_py.sample_command(
            command, source=arguments.pmu, frequency=arguments.frequency, period=arguments.period
        )
    except autofdo_py.CommandError as error:
        say(f"error: {error}")
        return error.exit_status
    try:
        converting.finish(arguments, converter.convert(ran.counts))
    except AutofdoError as error:
        # A program that failed is the likelier cause, and its status says more than ours.
        say(f"error: {error}")
        return ran.exit_status or OWN_FAILURE
    return ran.exit_status
