"""A table of text, as views produce it and commands print it."""

from collections.abc import Sequence
from typing import NamedTuple

Row = Sequence[str]


class Table(NamedTuple):
    heading: list[str]
    header: Row
    rows: list[Row]
