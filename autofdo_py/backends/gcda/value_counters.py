"""The histograms of a .gcda file: indirect call targets, divisors, and sizes of block operations.

GCC reads those of each kind in the order of its statements, so every site has its counters. Those
of a site that was not probed say nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable

from autofdo_py.backends.gcda.format import CounterKind, Counters
from autofdo_py.backends.gcda.graphs import Graph, Operation
from autofdo_py.backends.gcda.source_counts import SourceCounts
from autofdo_py.profile.model import OTHER_TARGETS
from autofdo_py.support.values import MAX_EXACT_SIZE, OTHER_DIVISORS, ValueKind, histogram

MOST_VALUES = 4
MEAN_SIZES_FROM = 16
"""Given a mean size of up to 8 KiB, `decide_alg` in older releases replaces the library's call by a
plain loop or a `rep` instruction, which takes longer to start than a short copy takes in all."""


def value_counters(
    graph: Graph,
    measured: SourceCounts,
    counts: list[int],
    ident_of: Callable[[str], int],
    release: int,
) -> Counters:
    """None at all unless something was measured. `counts` are those of the arcs."""
    indirect = [call for call in graph.calls if not call.callee]
    has_targets = any(measured.targets.get(call.place) for call in indirect)
    if not (has_targets or measured.values):
        return {}
    if len(indirect) != len(graph.called_pointers):
        return {}
    # GCC's `check_counter` wants each histogram to add up to the count of its block.
    executions = Counter[int]()
    for arc, count in zip(graph.notes.arcs, counts, strict=True):
        executions[arc.target] += count
    counters: Counters = defaultdict(list)
    for call in indirect:
        targets = measured.targets[call.place]
        known = {ident_of(name): n for name, n in targets.items() if name != OTHER_TARGETS}
        counters[CounterKind.INDIRECT_CALL] += _commonest(
            known, targets.total(), executions[call.block]
        )
    for operation in graph.operations:
        _add_operation(counters, operation, measured, executions[operation.block], release)
    return counters


def _add_operation(
    counters: Counters, operation: Operation, measured: SourceCounts, executions: int, release: int
) -> None:
    def seen(kind: ValueKind) -> dict[int, int]:
        return histogram(measured.values.get(operation.place, {}), kind)

    if operation.is_block_operation:
        sizes, alignments = seen(ValueKind.SIZE), seen(ValueKind.ALIGNMENT)
        exact = {size: n for size, n in sizes.items() if size <= MAX_EXACT_SIZE}
        calls = sum(sizes.values())
        counters[CounterKind.TOPN] += _commonest(exact, calls, executions)
        if calls and release >= MEAN_SIZES_FROM:
            mean = sum(min(size, 1 << 31) * n for size, n in sizes.items()) / calls
            counters[CounterKind.AVERAGE] += [round(mean * executions), executions]
        else:
            counters[CounterKind.AVERAGE] += [0, 0]
        counters[CounterKind.IOR] += [math.gcd(*alignments)]
        return
    divisors = seen(ValueKind.DIVISOR)
    known = {divisor: n for divisor, n in divisors.items() if divisor != OTHER_DIVISORS}
    counters[CounterKind.TOPN] += _commonest(known, sum(divisors.values()), executions)
    if operation.is_unsigned_remainder:
        (powers,) = _shares(seen(ValueKind.POWER_OF_TWO), [1], executions)
        # From zeros, GCC would expect a power of two.
        counters[CounterKind.POW2] += [max(executions - powers, not powers), powers]
        small = _shares(seen(ValueKind.QUOTIENT), [0, 1], executions)
        counters[CounterKind.INTERVAL] += [*small, executions - sum(small), 0]


def _commonest(seen: dict[int, int], total: int, executions: int) -> list[int]:
    pairs = [
        (value, executions * n // total) for value, n in Counter(seen).most_common(MOST_VALUES) if n
    ]
    return [executions, len(pairs), *(number for pair in pairs for number in pair)]


def _shares(seen: dict[int, int], numbers: list[int], executions: int) -> list[int]:
    return [executions * seen.get(number, 0) // max(sum(seen.values()), 1) for number in numbers]
