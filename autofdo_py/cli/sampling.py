"""What `run` and `attach` share: their options, and putting the samples to use or in safety."""

import argparse
import os
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import positive
from autofdo_py.cli.terminal import say
from autofdo_py.errors import AutofdoError

if TYPE_CHECKING:
    from autofdo_py import RecordingCounts


def add_source_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pmu",
        choices=("auto", "lbr", "brbe", "spe", "cycles", "timer"),
        default="auto",
        help="what to sample (default: the best that this machine has)",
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
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("--frequency", type=positive, metavar="HZ", help="samples a second on each CPU")
    rate("--period", type=positive, metavar="N", help="events between samples")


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
        arguments = self._arguments
        if arguments.counts is not None:
            with _kept_on_failure(counts, arguments.counts):
                self._write_counts(counts)
        if self._converter is None:
            return
        with _kept_on_failure(counts, None if arguments.counts else arguments.output):
            if crash:
                raise AutofdoError(f"{crash}, so {arguments.output} was not written")
            converting.finish(arguments, self._converter.convert(relocate(counts)))

    def _write_counts(self, counts: "RecordingCounts") -> None:
        path = self._arguments.counts
        if not counts.modules:
            raise AutofdoError(
                f"no samples in any binary, so {path} was not written; sample for longer"
            )
        autofdo_py.write_counts(counts, path)
        say(f"wrote {path}: {counts.samples.total():,} samples {converting.losses(counts)}")
        if self._converter is None:
            say(_how_to_convert(path))


@contextmanager
def _kept_on_failure(counts: "RecordingCounts", near: str | None) -> Iterator[None]:
    """Save the counts first and remove them after success, so that they survive a kill too."""
    if near is None or not counts.modules:
        yield
        return
    from autofdo_py.conversion.counts_output import save_counts_near

    saved = save_counts_near(counts, near)
    whereabouts = (
        f"the samples are saved in {saved}; {_how_to_convert(saved)}"
        if saved
        else "the samples could not be saved either, here or among the temporary files"
    )
    try:
        with _last_words(whereabouts):
            yield
    except AutofdoError as error:
        raise AutofdoError(f"{error}; {whereabouts}") from error
    except BaseException:
        say(whereabouts)
        raise
    if saved:
        saved.unlink(missing_ok=True)


@contextmanager
def _last_words(message: str) -> Iterator[None]:
    """Say this if SIGTERM ends the process."""
    speaker = os.getpid()

    def die(*_: object) -> None:
        if os.getpid() == speaker:  # and not a worker, which has inherited the handler
            say(message)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    previous = signal.getsignal(signal.SIGTERM)
    if previous == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, die)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _how_to_convert(path: str | Path) -> str:
    return f"`autofdo-py offline {shlex.quote(str(path))} -b BINARY` converts them"
