"""Options, and kinds of value, that several commands have."""

import argparse
import codecs
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from autofdo_py.backends.afdo.releases import DIALECTS
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.quantities import parse_percentage


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def seconds(text: str, *, may_be_zero: bool = False) -> float:
    with suppress(ValueError):
        if (value := float(text)) > 0 or (may_be_zero and value == 0):
            return value
    number = "number" if may_be_zero else "positive number"
    raise argparse.ArgumentTypeError(f"{text!r} is not a {number} of seconds")


def percentage(text: str) -> float:
    try:
        return parse_percentage(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.9 or 90%")


def input_path(text: str) -> str:
    return "/dev/stdin" if text == "-" else text


def output_path(text: str) -> str:
    return "/dev/stdout" if text == "-" else text


def add_gcc_argument(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--gcc", type=int, choices=DIALECTS, metavar="RELEASE",
        help=f"the GCC that will read the profile, {min(DIALECTS)} to {max(DIALECTS)} "
        f"(default: {default})")  # fmt: skip


def add_debug_dir_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--debug-dir", action="append", default=[], metavar="FOLDER",
        help="also look here for debug files; may be repeated")  # fmt: skip


def add_jobs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--jobs", type=positive, metavar="N",
        help="the most processes to work in (default: the usable CPUs, up to 8)")  # fmt: skip


def add_source_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pmu",
        choices=("auto", "lbr", "brbe", "spe", "cycles", "timer"),
        default="auto",
        help="what to sample (default: the best that this machine has)",
    )


def add_rate_arguments(parser: argparse.ArgumentParser) -> None:
    rate = parser.add_mutually_exclusive_group().add_argument
    rate("--frequency", type=positive, metavar="HZ", help="samples a second on each CPU")
    rate("--period", type=positive, metavar="N", help="events between samples")


def add_probe_arguments(
    parser: argparse.ArgumentParser,
    default: str,
    overhead_type: Callable[[str], object] = percentage,
) -> None:
    add = parser.add_argument
    add("--overhead", type=overhead_type, metavar="PERCENT",
        help=f"the slow-down that samples and probes may cause (default: {default})")  # fmt: skip
    add("--no-probes", dest="probes", action="store_false", default=None,
        help="set no hardware breakpoints, which show the ways of branches and values")  # fmt: skip


def probe_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for those of the two options that were given."""
    given = {"overhead": arguments.overhead, "probes": arguments.probes}
    return {name: value for name, value in given.items() if value is not None}


def add_list_argument(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--list", action="append", default=[], metavar="FILE",
        help=f"a file that names {what}, one a line, or - for standard input")  # fmt: skip


def listed_names(lists: Iterable[str], what: str) -> Iterator[str]:
    """The lines of the files given with --list."""
    for path in lists:
        if not (names := lines_of(path, what)):
            raise AutofdoError(f"the list {path} names no {what}")
        yield from names


def lines_of(path: str, what: str) -> list[str]:
    """Those that are not blank, without the spaces around them."""
    from pathlib import Path

    try:
        text = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise AutofdoError(f"cannot read the list {path}: {error.strerror}") from error
    if b"\0" in text:
        raise AutofdoError(
            f"the list {path} has NUL bytes; it must be UTF-8 text, one {what} a line"
        )
    lines = map(bytes.strip, text.removeprefix(codecs.BOM_UTF8).splitlines())
    return [os.fsdecode(line) for line in lines if line]
