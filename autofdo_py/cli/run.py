"""Run a command, sample it and write its profile.

The command's streams and exit status pass through. A failure of autofdo-py itself gives 125.
"""

import argparse

import autofdo_py
from autofdo_py.cli import sampling
from autofdo_py.cli.terminal import say
from autofdo_py.errors import AutofdoError

OWN_FAILURE = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(failure_status=OWN_FAILURE)
    sampling.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        arguments.parser.error("give the command to run after --")
    outputs = sampling.Outputs(arguments)
    try:
        ran = autofdo_py.sample_command(command, **sampling.options(arguments))
    except autofdo_py.CommandError as error:
        say(f"error: {error}")
        return error.exit_status
    try:
        outputs.write(ran.counts, crash=ran.crash and f"{command[0]} died of {ran.crash}")
    except AutofdoError as error:
        # A program that failed is the likelier cause, and its status says more than ours.
        say(f"error: {error}")
        return ran.exit_status or OWN_FAILURE
    return ran.exit_status
