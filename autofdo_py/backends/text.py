"""Source profiles as text for other tools: LLVM's sample profile, and folded stacks."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

from autofdo_py.profile.model import (
    LINE_MASK,
    LINE_SHIFT,
    Function,
    Instance,
    SourceProfile,
    busiest_by_line,
    without_columns,
)
from autofdo_py.profile.names import demangled, standalone_name


def encode_llvm(profiles: Sequence[SourceProfile]) -> bytes:
    """Clang numbers discriminators in its own way, so each line gets its largest count."""
    folded = SourceProfile()
    for profile in profiles:
        for function, body in profile.functions.items():
            folded.add_function(
                Function(_llvm_name(function)), without_columns(body, LINE_MASK, LINE_MASK)
            )
    lines: list[str] = []
    for function, body in sorted(folded.functions.items()):
        total, own = _llvm_lines(body, " ")
        lines += [f"{function.name}:{total}:{body.head}", *own] if total else []
    return _text(lines)


def _llvm_name(function: Function) -> str:
    return _one_line(standalone_name(function.name)) or "<unnamed>"


def _llvm_lines(instance: Instance, indent: str) -> tuple[int, list[str]]:
    total, lines = sum(instance.counts.values()), []
    for at in sorted(instance.counts.keys() | instance.targets.keys()):
        targets = sorted(instance.targets.get(at, {}).items())
        calls = "".join(f" {_one_line(name)}:{count}" for name, count in targets)
        lines.append(f"{indent}{at >> LINE_SHIFT}: {instance.counts.get(at, 0)}{calls}")
    for at, function in sorted(instance.inlined):
        callee_total, own = _llvm_lines(instance.inlined[at, function], indent + " ")
        lines += [f"{indent}{at >> LINE_SHIFT}: {_llvm_name(function)}:{callee_total}", *own]
        total += callee_total
    return total, lines


def encode_folded(profiles: Sequence[SourceProfile]) -> bytes:
    """A line for each inline stack, with the sum of the line counts of its innermost function."""
    totals = Counter[str]()
    for function, body in chain.from_iterable(each.functions.items() for each in profiles):
        for stack, count in _stacks("", function, body):
            totals[stack] += count
    return _text([f"{stack} {count}" for stack, count in sorted((+totals).items())])


def _stacks(callers: str, function: Function, instance: Instance) -> Iterator[tuple[str, int]]:
    stack = callers + _one_line(demangled(function.name)).replace(";", ":")
    yield stack, sum(busiest_by_line(instance.counts).values())
    for (_, callee), inlined in instance.inlined.items():
        yield from _stacks(stack + ";", callee, inlined)


def _one_line(name: str) -> str:
    return re.sub(r"[\x00-\x1f]", "?", name)


def _text(lines: list[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))
