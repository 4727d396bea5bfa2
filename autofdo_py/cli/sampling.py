"""What `run` and `attach` share: their options, and putting the samples to use or in safety."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import autofdo_py
from autofdo_py.backends import BACKENDS
from autofdo_py.cli import converting
from autofdo_py.cli.options import add_rate_arguments, add_source_argument
from autofdo_py.cli.rescue import how_to_convert, keeping_counts, keeping_memory
from autofdo_py.cli.summary import NOTABLE_MISSED_SHARE, losses
from autofdo_py.cli.terminal import say
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import has_contents, is_folder

if TYPE_CHECKING:
    from autofdo_py import Conversion, Converter, MemoryRun, RecordingCounts

_HOW_TO_MISS_LESS = (
    "a higher --frequency misses less, and with CAP_PERFMON or kernel.perf_event_paranoid=0 "
    "such tasks are sampled once they are noticed"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `sample_command` and `sample_process`."""
    rate = {"frequency": arguments.frequency, "period": arguments.period}
    return {"source": arguments.pmu, "event": arguments.trigger, **rate}


class Failure(NamedTuple):
    """How the sampled program failed. Its samples then replace no earlier ones."""

    description: str
    is_crash: bool
    """After a crash, not even a first profile is written. `diff` and `grep` fail in normal use."""


class Outputs:
    """The profile and the counts file. Making it checks all that can be checked beforehand."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._converter = None
        if arguments.counts is None or converting.has_output(arguments):
            self._converter = converting.prepare(arguments)
        elif arguments.binary:
            from autofdo_py.binary.elf import ElfFile

            for path in arguments.binary:
                ElfFile(path)
        if arguments.counts is not None:
            autofdo_py.check_counts_output(arguments.counts)
            if (
                self._converter
                and Path(arguments.counts).resolve() == Path(arguments.output).resolve()
            ):
                arguments.parser.error("--counts and -o name the same file")

    def write(
        self,
        counts: "RecordingCounts",
        *,
        failure: Failure | None = None,
        relocate: Callable[["RecordingCounts"], "RecordingCounts"] = lambda counts: counts,
    ) -> None:
        """Write what was asked for. If that fails, or the program did, the counts are kept."""
        self._write(counts, failure, lambda converter: converter.convert(relocate(counts)))

    def write_with_memory(self, collected: "MemoryRun", *, failure: Failure | None) -> None:
        """The same, with a memory profile that is kept too, and needs no samples of code."""
        from autofdo_py.memprof.views import headline, memory_rows

        counts, memory = collected.run.counts, collected.memory
        for note in collected.notes:
            if note != collected.why_empty:
                say(note)
        if collected.why_empty:
            try:
                self.write(counts, failure=failure)
            except AutofdoError as error:
                say(f"error: {error}")
            raise AutofdoError(f"there is no memory profile: {collected.why_empty}")
        gcc = self._arguments.gcc or collected.built_by
        with keeping_memory(memory, gcc, self._arguments.output):
            self._write(counts, failure, partial(self._convert_with_memory, collected, gcc))
        say(f"memory: {headline(memory_rows(memory))}")

    def _write(
        self,
        counts: "RecordingCounts",
        failure: Failure | None,
        convert: Callable[["Converter"], "Conversion | None"],
    ) -> None:
        arguments = self._arguments
        if (share := counts.missed_time_share) > NOTABLE_MISSED_SHARE:
            say(
                f"up to {share:.0%} of the CPU time was missed, in threads or processes that "
                f"ended between samples; {_HOW_TO_MISS_LESS}"
            )
        if arguments.counts is not None:
            with keeping_counts(counts, arguments.counts):
                _spare_earlier_output(arguments.counts, failure)
                self._write_counts(counts)
        if self._converter is None:
            return
        with keeping_counts(counts, None if arguments.counts else arguments.output):
            if failure and failure.is_crash:
                raise AutofdoError(f"{failure.description}, so {arguments.output} was not written")
            _spare_earlier_output(arguments.output, failure)
            if conversion := convert(self._converter):
                converting.finish(arguments, conversion)

    def _convert_with_memory(
        self, collected: "MemoryRun", gcc: int | None, converter: "Converter"
    ) -> "Conversion | None":
        """If the code was hardly sampled, write the memory profile alone and return nothing."""
        from dataclasses import replace

        from autofdo_py.binary.errors import NoDebugInfoError
        from autofdo_py.matching.selection import NoSamplesError
        from autofdo_py.pipeline import TooFewSamplesError

        try:
            return replace(converter.convert(collected.run.counts), memory=collected.memory)
        except (TooFewSamplesError, NoSamplesError, NoDebugInfoError) as error:
            say(f"no execution counts for -fauto-profile: {error}")
        output = self._arguments.output
        path, has_counts = autofdo_py.write_memory_profile(collected.memory, output, gcc)
        beside = "beside the execution counts of an earlier run" if has_counts else "alone"
        say(f"wrote {path}: the memory profile {beside}")
        return None

    def _write_counts(self, counts: "RecordingCounts") -> None:
        path = self._arguments.counts
        if not counts.modules:
            raise AutofdoError(
                f"no samples in any binary, so {path} was not written; sample for longer"
            )
        autofdo_py.write_counts(counts, path)
        say(f"wrote {path}: {counts.samples.total():,} samples {losses(counts)}")
        if self._converter is None:
            say(how_to_convert(path))


def _spare_earlier_output(output: str, failure: Failure | None) -> None:
    if failure is None:
        return
    profiles = (path for b in BACKENDS.values() for path in Path(output).glob(f"*{b.suffix}"))
    if any(map(has_contents, profiles if is_folder(output) else [Path(output)])):
        raise AutofdoError(f"{failure.description}, so {output} was left as it is")
