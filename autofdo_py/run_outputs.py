"""Putting the samples of a live run to use, or in safety.

A run cannot always be repeated, so what it gathered is saved before it is converted, and survives
a failure or a kill. A program that failed may have done untypical work, so its samples replace no
earlier output. After a crash not even a first profile is written; other failures do give one,
because programs such as `diff` and `grep` fail in normal use.
"""

from __future__ import annotations

import os
import shlex
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from autofdo_py.backends import BACKENDS, DEFAULT_FORMAT
from autofdo_py.samples.counts import NOTABLE_MISSED_SHARE, RecordingCounts
from autofdo_py.samples.counts_file import check_counts_output, encode_counts, write_counts
from autofdo_py.samples.live import LiveRun
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import OutputError, has_contents, is_folder
from autofdo_py.support.paths import StrPath

# A run that writes counts alone has no use for the pipeline, and should not wait for it to load.
if TYPE_CHECKING:
    from autofdo_py.backends.interface import Conversion
    from autofdo_py.memprof.collect.collector import MemoryRun
    from autofdo_py.pipeline import Converter, WrittenProfile

_NOWHERE = "could not be saved either, here or among the temporary files"
_HOW_TO_MISS_LESS = (
    "a higher --frequency misses less, and with CAP_PERFMON or kernel.perf_event_paranoid=0 "
    "such tasks are sampled once they are noticed"
)


class SameOutputError(OutputError):
    """One file was named for both the profile and the counts."""


class UnusedRunError(AutofdoError):
    """An output of a run was not written."""

    def __init__(self, message: str, saved: list[Path]) -> None:
        super().__init__(message)
        self.saved = saved
        """The files that hold the run's counts and memory profile instead."""


class RunOutputs:
    """A profile, a counts file or both. Making this checks all that can be checked beforehand.

    Without a `converter`, no profile is written. `gcc`, `format` and `extensions` are those of
    `write_profiles`. `announce` is told each message for the user, and `on_profiles` what
    `write_profiles` was given and returned.
    """

    def __init__(
        self,
        converter: Converter | None,
        output: StrPath = "fbdata.afdo",
        gcc: int | None = None,
        *,
        format: str = DEFAULT_FORMAT,
        extensions: bool = True,
        counts_file: StrPath | None = None,
        announce: Callable[[str], None] = lambda _: None,
        on_profiles: Callable[[Conversion, list[WrittenProfile]], None] = lambda *_: None,
    ) -> None:
        if converter:
            from autofdo_py.pipeline import check_output

            check_output(output, gcc, format)
        if counts_file is not None:
            check_counts_output(counts_file)
            if converter and Path(counts_file).resolve() == Path(output).resolve():
                raise SameOutputError("--counts and -o name the same file")
        self._converter, self._output, self._counts_file = converter, output, counts_file
        self._gcc, self._format, self._extensions = gcc, format, extensions
        self._announce, self._on_profiles = announce, on_profiles

    def write(
        self,
        sampled: LiveRun | RecordingCounts,
        relocate: Callable[[RecordingCounts], RecordingCounts] = lambda counts: counts,
    ) -> None:
        """Write the outputs of a command's run, or of a process's counts.

        `relocate` may point the counts at other copies of their binaries, for the profile alone.
        """
        counts, run = (sampled.counts, sampled) if isinstance(sampled, LiveRun) else (sampled, None)
        with self._profile_stage(counts, run) as converter:
            if converter:
                self._write_profiles(converter.convert(relocate(counts)))

    def write_with_memory(self, collected: MemoryRun) -> None:
        """The same with a memory profile, which is written alone if the code was hardly sampled."""
        from autofdo_py.backends.afdo.profile_file import encode_without_counts
        from autofdo_py.memprof.views import headline, memory_rows

        run, memory = collected.run, collected.memory
        for note in collected.notes:
            if note != collected.why_empty:
                self._announce(note)
        if collected.why_empty:
            try:
                self.write(run)
            except AutofdoError as error:
                self._announce(f"error: {error}")
            raise AutofdoError(f"there is no memory profile: {collected.why_empty}")
        gcc = self._gcc or collected.built_by
        saved = _save_near(encode_without_counts(gcc, memory), ".memory.afdo", self._output)
        where = f"is saved in {saved}" if saved else _NOWHERE
        with (
            self._kept_on_failure(saved, f"the memory profile {where}"),
            self._profile_stage(run.counts, run) as converter,
        ):
            if converter:
                self._write_code_and_memory(converter, collected, gcc)
        self._announce(f"memory: {headline(memory_rows(memory))}")

    @contextmanager
    def _profile_stage(
        self, counts: RecordingCounts, run: LiveRun | None
    ) -> Iterator[Converter | None]:
        """Write the counts file, and keep the counts safe while the caller writes a profile."""
        if (share := counts.missed_time_share) > NOTABLE_MISSED_SHARE:
            self._announce(
                f"up to {share:.0%} of the CPU time was missed, in threads or processes that "
                f"ended between samples; {_HOW_TO_MISS_LESS}"
            )
        if self._counts_file is not None:
            with self._keeping_counts(counts, self._counts_file):
                _spare_earlier_output(self._counts_file, run)
                self._write_counts(counts, self._counts_file)
        if self._converter is None:
            yield None
            return
        with nullcontext() if self._counts_file else self._keeping_counts(counts, self._output):
            if run and run.crash:
                raise AutofdoError(f"{run.failure}, so {self._output} was not written")
            _spare_earlier_output(self._output, run)
            yield self._converter

    def _write_counts(self, counts: RecordingCounts, path: StrPath) -> None:
        if not counts.modules:
            raise AutofdoError(
                f"no samples in any binary, so {path} was not written; sample for longer"
            )
        write_counts(counts, path)
        samples = counts.samples.total()
        self._announce(f"wrote {path}: {samples:,} samples {counts.describe_losses()}")
        if self._converter is None:
            self._announce(_how_to_convert(path))

    def _write_profiles(self, conversion: Conversion) -> None:
        from autofdo_py.pipeline import write_profiles

        written = write_profiles(
            conversion, self._output, self._gcc, format=self._format, extensions=self._extensions
        )
        self._on_profiles(conversion, written)

    def _write_code_and_memory(
        self, converter: Converter, collected: MemoryRun, gcc: int | None
    ) -> None:
        from autofdo_py.binary.errors import NoDebugInfoError
        from autofdo_py.matching.selection import NoSamplesError
        from autofdo_py.memprof.formats.afdo_file import write_memory_profile
        from autofdo_py.pipeline import TooFewSamplesError

        try:
            conversion = converter.convert(collected.run.counts)
        except (TooFewSamplesError, NoSamplesError, NoDebugInfoError) as error:
            self._announce(f"no execution counts for -fauto-profile: {error}")
            path, has_counts = write_memory_profile(collected.memory, self._output, gcc)
            beside = "beside the execution counts of an earlier run" if has_counts else "alone"
            self._announce(f"wrote {path}: the memory profile {beside}")
        else:
            self._write_profiles(replace(conversion, memory=collected.memory))

    def _keeping_counts(
        self, counts: RecordingCounts, near: StrPath
    ) -> AbstractContextManager[None]:
        if not counts.modules:
            return nullcontext()
        saved = _save_near(encode_counts(counts), ".counts", near)
        where = f"are saved in {saved}; {_how_to_convert(saved)}" if saved else _NOWHERE
        return self._kept_on_failure(saved, f"the samples {where}")

    @contextmanager
    def _kept_on_failure(self, saved: Path | None, whereabouts: str) -> Iterator[None]:
        """Delete the saved file if the block succeeds, and otherwise tell the user where it is."""
        try:
            with _before_sigterm(lambda: self._announce(whereabouts)):
                yield
        except AutofdoError as error:
            earlier = error.saved if isinstance(error, UnusedRunError) else []
            kept = [*earlier, saved] if saved else earlier
            raise UnusedRunError(f"{error}; {whereabouts}", kept) from error
        except BaseException:
            self._announce(whereabouts)
            raise
        if saved:
            saved.unlink(missing_ok=True)


def _spare_earlier_output(output: StrPath, run: LiveRun | None) -> None:
    if not (run and run.failure):
        return
    profiles = (path for b in BACKENDS.values() for path in Path(output).glob(f"*{b.suffix}"))
    if any(map(has_contents, profiles if is_folder(output) else [Path(output)])):
        raise AutofdoError(f"{run.failure}, so {output} was left as it is")


def _how_to_convert(path: StrPath) -> str:
    return f"`autofdo-py offline {shlex.quote(str(path))} -b BINARY` converts them"


@contextmanager
def _before_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """If SIGTERM arrives, do this and then pass it to the previous handler, so that these nest."""
    owner, previous = os.getpid(), signal.getsignal(signal.SIGTERM)

    def handle(*_: object) -> None:
        if os.getpid() == owner:  # and not a worker, which has inherited the handler
            action()
        signal.signal(signal.SIGTERM, previous)
        signal.raise_signal(signal.SIGTERM)

    with ExitStack() as undo:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and previous not in (signal.SIG_IGN, None):
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handle))
        yield


def _save_near(data: bytes, suffix: str, output: StrPath) -> Path | None:
    """Write a new, private file beside an output, or else among the temporary files, if we can."""
    is_stream = os.path.exists(output) and not (os.path.isfile(output) or os.path.isdir(output))  # noqa: PTH110, PTH112, PTH113 (they never raise)
    for folder in [Path(output).parent] * (not is_stream) + [None]:
        with suppress(OSError):
            return _write_private(data, suffix, folder)
    return None


def _write_private(data: bytes, suffix: str, folder: Path | None) -> Path:
    fd, name = tempfile.mkstemp(prefix="autofdo-", suffix=suffix, dir=folder)
    try:
        with os.fdopen(fd, "wb") as file:
            file.write(data)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
