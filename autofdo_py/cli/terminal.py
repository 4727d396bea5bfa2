"""Printing. Names from recordings and binaries can hold anything, and must stay text."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from autofdo_py.support.errors import AutofdoError

if TYPE_CHECKING:
    from rich.progress import Progress

SECONDS_BEFORE_PROGRESS = 0.5
_SECONDS_PER_FRAME = 0.1


def replace_closed_streams() -> None:
    """Python sets a standard stream to None if the process was started without it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def printable(text: str) -> str:
    """Escape control characters and bytes that are not text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Tell the user something that is not the command's result."""
    print(f"autofdo-py: {printable(message)}", file=sys.stderr)


def print_line(text: str = "") -> None:
    """Print part of the result, escaping also what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    _print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def print_json(value: object) -> None:
    """Give each key, and each item of a list, a line. Indenting it all takes ten times as long."""
    import json

    def spread(part: object, indent: str) -> str:
        if isinstance(part, dict) and part and not indent:
            items = (f"{json.dumps(key)}: {spread(each, '  ')}" for key, each in part.items())
            return "{\n  " + ",\n  ".join(items) + "\n}"
        if isinstance(part, list) and part:
            return "[" + ",".join(f"\n  {indent}{json.dumps(n)}" for n in part) + f"\n{indent}]"
        return json.dumps(part)

    _print(spread(value, ""))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Right-align all columns but the last, which holds names of any length."""
    lines = [[*map(printable, line)] for line in (header, *rows)]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    for *numbers, name in lines:
        print_line("  ".join([*map(str.rjust, numbers, widths), name]).rstrip())


def flush_result() -> None:
    _print("", end="", flush=True)


def _print(text: str, end: str = "\n", flush: bool = False) -> None:
    try:
        print(text, end=end, flush=flush)
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_result()
        raise AutofdoError(f"cannot write to standard output: {error.strerror}") from error


def discard_result() -> None:
    """Keep Python from trying again, at exit, to write what could not be written."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def progress_bar(find_total: Callable[[], int | None]) -> Iterator[Callable[[int], None] | None]:
    """Give a function that shows the bytes read so far, once someone is waiting at a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    bar = None
    next_frame = time.monotonic() + SECONDS_BEFORE_PROGRESS

    def show(done: int) -> None:
        nonlocal bar, next_frame
        if time.monotonic() >= next_frame:
            bar = bar or cleanup.enter_context(_new_bar(find_total()))
            bar.update(bar.task_ids[0], completed=done, refresh=True)
            next_frame = time.monotonic() + _SECONDS_PER_FRAME

    with ExitStack() as cleanup:
        yield show


def _new_bar(total: int | None) -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    # No thread redraws it: workers are forked meanwhile, and could inherit a held lock.
    bar = progress.Progress(
        "reading", *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    )
    bar.add_task("", total=total)
    return bar
