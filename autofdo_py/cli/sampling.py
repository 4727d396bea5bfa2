"""The commands that sample a live program: `run` and `attach`."""

import argparse
import math
from functools import partial
from typing import TYPE_CHECKING, Any

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import (
    add_probe_arguments,
    add_rate_arguments,
    add_source_argument,
    positive,
    probe_options,
    seconds,
)
from autofdo_py.cli.terminal import say
from autofdo_py.support.errors import AutofdoError

if TYPE_CHECKING:
    from autofdo_py import MemoryRun, RunOutputs

OWN_FAILURE = 125


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.set_defaults(failure_status=OWN_FAILURE)
    _add_sampling_arguments(parser)
    add = parser.add_argument
    add("--memprof", action="store_true",
        help="add a memory profile of the command's allocations; needs a C compiler")  # fmt: skip
    add("--cold-lifetime", type=partial(seconds, may_be_zero=True), metavar="SECONDS",
        help="with --memprof, the least mean lifetime of cold blocks (default: 200)")  # fmt: skip
    add("command", nargs=argparse.REMAINDER, help="the command and its arguments")


def run(arguments: argparse.Namespace) -> int:
    """Run a command, sample it and write its profile.

    The command's streams and exit status pass through. A failure of autofdo-py itself gives 125.
    """
    from autofdo_py.samples.live import describe_left_running

    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        arguments.parser.error("give the command to run after --")
    if arguments.cold_lifetime is not None and not arguments.memprof:
        arguments.parser.error("--cold-lifetime needs --memprof")
    if arguments.memprof and arguments.counts is not None and not converting.has_output(arguments):
        arguments.parser.error("a counts file cannot hold the profile of --memprof; add -o")
    outputs, options = _outputs(arguments), _options(arguments)
    try:
        collected = _collect(command, arguments, options) if arguments.memprof else None
        ran = collected.run if collected else autofdo_py.sample_command(command, **options)
    except autofdo_py.CommandError as error:
        say(f"error: {error}")
        return error.exit_status
    if ran.left_running:
        say(describe_left_running(ran.left_running))
    try:
        if collected:
            outputs.write_with_memory(collected)
        else:
            outputs.write(ran)
    except AutofdoError as error:
        # A program that failed is the likelier cause, and its status says more than ours.
        say(f"error: {error}")
        return ran.exit_status or OWN_FAILURE
    return ran.exit_status


def _collect(
    command: list[str], arguments: argparse.Namespace, options: dict[str, Any]
) -> "MemoryRun":
    if arguments.cold_lifetime is not None:
        options = {**options, "cold_seconds": arguments.cold_lifetime}
    return autofdo_py.collect_memory_profile(
        command, binaries=arguments.binary, debug_dirs=arguments.debug_dir, **options
    )


def add_attach_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("process", type=positive, metavar="PID", help="the process to sample")
    add("-d", "--duration", type=seconds, default=math.inf, metavar="SECONDS",
        help="how long to sample (default: until the process ends, or Ctrl-C)")  # fmt: skip
    _add_sampling_arguments(parser)


def attach(arguments: argparse.Namespace) -> int:
    """Sample a running process and write its profile.

    All its threads and descendants are sampled, until the duration is over, it ends, or Ctrl-C.
    """
    from autofdo_py.matching.running_files import RunningFiles
    from autofdo_py.samples.live import process_tree

    pid, duration = arguments.process, arguments.duration
    until = "until it ends, or Ctrl-C" if duration == math.inf else f"for {duration:g} seconds"
    with RunningFiles(process_tree(pid)) as files:
        outputs = _outputs(arguments)
        for binary in arguments.binary:
            files.check(binary)
        counts = autofdo_py.sample_process(
            pid,
            duration,
            on_start=lambda source: say(f"sampling process {pid} {until} ({source.description})"),
            **_options(arguments),
        )
        if arguments.binary:
            outputs.write(counts)
        else:
            outputs.write(counts, relocate=files.relocate)
    return 0


def _add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    converting.add_conversion_arguments(
        parser, "the sampled binaries that have debug information, apart from the system's"
    )
    add = parser.add_argument
    add("--counts", metavar="FILE",
        help="write address counts, which need no debug information, for `offline` to convert; "
        "a profile is then written only if -o is given")  # fmt: skip
    add_source_argument(parser)
    add("--event", dest="trigger", metavar="NAME",
        help="what triggers a sample: cycles, instructions, branches, task-clock, a name from "
        "sysfs or a raw code such as r20c4 (default: what suits --pmu)")  # fmt: skip
    add_rate_arguments(parser)
    add_probe_arguments(parser, "5%%")


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `sample_command` and `sample_process`."""
    rate = {"frequency": arguments.frequency, "period": arguments.period}
    return {"source": arguments.pmu, "event": arguments.trigger, **rate, **probe_options(arguments)}


def _outputs(arguments: argparse.Namespace) -> "RunOutputs":
    """Check the binaries and the outputs, before any samples are taken."""
    from autofdo_py.binary.elf import ElfFile

    converter = None
    if arguments.counts is None or converting.has_output(arguments):
        converter = converting.prepare(arguments)
    else:
        for path in arguments.binary:
            ElfFile(path)
    try:
        return autofdo_py.RunOutputs(
            converter,
            arguments.output,
            arguments.gcc,
            format=arguments.format,
            extensions=not arguments.no_extensions,
            counts_file=arguments.counts,
            announce=say,
            on_profiles=partial(
                converting.describe,
                chosen=arguments.gcc is not None,
                extensions=converting.wants_extensions(arguments),
            ),
        )
    except autofdo_py.SameOutputError as error:
        parser: argparse.ArgumentParser = arguments.parser
        parser.error(str(error))
