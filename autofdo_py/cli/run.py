"""Run a command, sample it and write its profile.

The command's streams and exit status pass through. A failure of autofdo-py itself gives 125.
"""

import argparse
from functools import partial
from typing import Any

import autofdo_py
from autofdo_py.cli import converting, sampling
from autofdo_py.cli.options import seconds
from autofdo_py.cli.terminal import say
from autofdo_py.support.errors import AutofdoError

OWN_FAILURE = 125


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(failure_status=OWN_FAILURE)
    sampling.add_arguments(parser)
    add = parser.add_argument
    add("--memprof", action="store_true",
        help="add a memory profile of the command's allocations; needs a C compiler")  # fmt: skip
    add("--cold-lifetime", type=partial(seconds, may_be_zero=True), metavar="SECONDS",
        help="with --memprof, the least mean lifetime of cold blocks (default: 200)")  # fmt: skip
    add("command", nargs=argparse.REMAINDER, help="the command and its arguments")


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.samples.live import describe_left_running

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        arguments.parser.error("give the command to run after --")
    if arguments.cold_lifetime is not None and not arguments.memprof:
        arguments.parser.error("--cold-lifetime needs --memprof")
    if arguments.memprof and arguments.counts is not None and not converting.has_output(arguments):
        arguments.parser.error("a counts file cannot hold the profile of --memprof; add -o")
    outputs, options = sampling.Outputs(arguments), sampling.options(arguments)
    try:
        collected = _collect(command, arguments, options) if arguments.memprof else None
        ran = collected.run if collected else autofdo_py.sample_command(command, **options)
    except autofdo_py.CommandError as error:
        say(f"error: {error}")
        return error.exit_status
    if ran.left_running:
        say(describe_left_running(ran.left_running))
    failure = None
    if ran.has_failed:
        how = f"died of {ran.crash}" if ran.crash else f"failed with status {ran.exit_status}"
        failure = sampling.Failure(f"{command[0]} {how}", is_crash=bool(ran.crash))
    try:
        if collected:
            outputs.write_with_memory(collected, failure=failure)
        else:
            outputs.write(ran.counts, failure=failure)
    except AutofdoError as error:
        # A program that failed is the likelier cause, and its status says more than ours.
        say(f"error: {error}")
        return ran.exit_status or OWN_FAILURE
    return ran.exit_status


def _collect(
    command: list[str], arguments: argparse.Namespace, options: dict[str, Any]
) -> "autofdo_py.MemoryRun":
    if arguments.cold_lifetime is not None:
        options = {**options, "cold_seconds": arguments.cold_lifetime}
    return autofdo_py.collect_memory_profile(
        command, binaries=arguments.binary, debug_dirs=arguments.debug_dir, **options
    )
