"""Printing. Names from recordings and binaries can hold anything, and must stay text."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

MIN_BYTES_FOR_PROGRESS = 200 << 20


def printable(text: str) -> str:
    """Escape control characters and bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Tell the user something that is not the command's result."""
    print(f"autofdo-py: {printable(message)}", file=sys.stderr)


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Right-align all columns but the last, which holds names of any length."""
    lines = [header, *rows]
    widths = [max(len(line[column]) for line in lines) for column in range(len(header) - 1)]
    for *numbers, name in lines:
        print(*map(str.rjust, numbers, widths), printable(name), sep="  ")


@contextmanager
def progress_bar(total: int | None) -> Iterator[Callable[[int], None] | None]:
    """Give a function that shows the bytes read so far, if someone is waiting at a terminal."""
    if not sys.stderr.isatty() or (total is not None and total < MIN_BYTES_FOR_PROGRESS):
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        "reading", *columns, console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=total)
        yield lambda done: bar.update(task, completed=done)
