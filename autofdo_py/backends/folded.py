"""The back end for flame graph tools: folded stacks."""

from collections import Counter
from collections.abc import Iterator

from autofdo_py.backends.interface import Conversion, Encoded, EncodeOptions, encode_lines, one_line
from autofdo_py.profile.model import (
    Function,
    Instance,
    busiest_by_line,
)
from autofdo_py.profile.names import demangled


def encode(conversion: Conversion, options: EncodeOptions) -> Encoded:
    """A line for each inline stack, with the sum of the line counts of its innermost function."""
    totals = Counter[str]()
    for binary in conversion.binaries:
        for function, body in binary.profile.functions.items():
            for stack, count in _stacks("", function, body):
                totals[stack] += count
    return encode_lines(conversion, (f"{stack} {n}" for stack, n in sorted((+totals).items())))


def frame_label(text: str) -> str:
    """Keep a name from ending its frame or its line."""
    return one_line(text).replace(";", ":")


def _stacks(callers: str, function: Function, instance: Instance) -> Iterator[tuple[str, int]]:
    stack = callers + frame_label(demangled(function.name))
    yield stack, sum(busiest_by_line(instance.counts).values())
    for (_, callee), inlined in instance.inlined.items():
        yield from _stacks(stack + ";", callee, inlined)
