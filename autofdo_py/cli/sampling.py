"""What `run` and `attach` share: their options, and putting the samples to use or in safety."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import add_rate_arguments, add_source_argument
from autofdo_py.cli.rescue import how_to_convert, keeping_counts, keeping_memory
from autofdo_py.cli.summary import losses
from autofdo_py.cli.terminal import say
from autofdo_py.errors import AutofdoError

if TYPE_CHECKING:
    from autofdo_py import Conversion, Converter, MemoryRun, RecordingCounts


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
        crash: str | None = None,
        relocate: Callable[["RecordingCounts"], "RecordingCounts"] = lambda counts: counts,
    ) -> None:
        """Write what was asked for. If that fails, or the program crashed, the counts are kept."""
        self._write(counts, crash, lambda converter: converter.convert(relocate(counts)))

    def write_with_memory(self, collected: "MemoryRun", *, crash: str | None) -> None:
        """The same, with a memory profile that is kept too, and needs no samples of code."""
        from autofdo_py.report.memory import headline, memory_rows

        counts, memory, notes = collected.run.counts, collected.memory, collected.notes
        for note in notes if memory.contexts else notes[:-1]:
            say(note)
        if not memory.contexts:
            try:
                self.write(counts, crash=crash)
            except AutofdoError as error:
                say(f"error: {error}")
            raise AutofdoError(f"there is no memory profile: {notes[-1]}")
        gcc = self._arguments.gcc or collected.built_by
        with keeping_memory(memory, gcc, self._arguments.output):
            self._write(counts, crash, partial(self._convert_with_memory, collected, gcc))
        say(f"memory: {headline(memory_rows(memory))}")

    def _write(
        self,
        counts: "RecordingCounts",
        crash: str | None,
        convert: Callable[["Converter"], "Conversion | None"],
    ) -> None:
        arguments = self._arguments
        if arguments.counts is not None:
            with keeping_counts(counts, arguments.counts):
                self._write_counts(counts)
        if self._converter is None:
            return
        with keeping_counts(counts, None if arguments.counts else arguments.output):
            if crash:
                raise AutofdoError(f"{crash}, so {arguments.output} was not written")
            if conversion := convert(self._converter):
                converting.finish(arguments, conversion)

    def _convert_with_memory(
        self, collected: "MemoryRun", gcc: int | None, converter: "Converter"
    ) -> "Conversion | None":
        """If the code was hardly sampled, write the memory profile alone and return nothing."""
        from dataclasses import replace

        from autofdo_py.binary.errors import NoDebugInfoError
        from autofdo_py.conversion.converter import TooFewSamplesError
        from autofdo_py.conversion.selection import NoSamplesError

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
