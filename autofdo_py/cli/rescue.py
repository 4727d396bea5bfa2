"""Saving what a run has gathered before it is used, so that it survives a failure or a kill."""

import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from autofdo_py.cli.terminal import say
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import save_near

if TYPE_CHECKING:
    from autofdo_py import MemoryProfile, RecordingCounts

_NOWHERE = "could not be saved either, here or among the temporary files"


def keeping_counts(counts: "RecordingCounts", near: str | None) -> AbstractContextManager[None]:
    if near is None or not counts.modules:
        return nullcontext()
    from autofdo_py.samples.counts_file import encode_counts

    if saved := save_near(encode_counts(counts), ".counts", near):
        return _kept_on_failure(saved, f"the samples are saved in {saved}; {how_to_convert(saved)}")
    return _kept_on_failure(None, f"the samples {_NOWHERE}")


def keeping_memory(
    memory: "MemoryProfile", gcc: int | None, near: str
) -> AbstractContextManager[None]:
    from autofdo_py.backends.afdo.profile_file import encode_without_counts

    saved = save_near(encode_without_counts(gcc, memory), ".memory.afdo", near)
    where = f"is saved in {saved}" if saved else _NOWHERE
    return _kept_on_failure(saved, f"the memory profile {where}")


def how_to_convert(path: str | Path) -> str:
    return f"`autofdo-py offline {shlex.quote(str(path))} -b BINARY` converts them"


@contextmanager
def _kept_on_failure(saved: Path | None, whereabouts: str) -> Iterator[None]:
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
    """Say this if SIGTERM ends the process, and then what the enclosing blocks have to say."""
    speaker, previous = os.getpid(), signal.getsignal(signal.SIGTERM)

    def die(*_: object) -> None:
        if os.getpid() == speaker:  # and not a worker, which has inherited the handler
            say(message)
        signal.signal(signal.SIGTERM, previous)
        signal.raise_signal(signal.SIGTERM)

    if previous not in (signal.SIG_IGN, None):
        signal.signal(signal.SIGTERM, die)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
