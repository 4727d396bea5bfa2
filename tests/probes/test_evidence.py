"""What is made of hits, on sequences whose truth is known."""

import random

import numpy as np
import pytest

from autofdo_py.binary.instructions import Instructions, Kind
from autofdo_py.flow.placed_counts import Placed
from autofdo_py.flow.probe_evidence import estimate_directions
from autofdo_py.samples.counts import CountTable
from autofdo_py.samples.probes import budget
from autofdo_py.samples.probes.sites import Site, SiteKind
from autofdo_py.samples.probes.tally import MOST_HITS, Tally
from autofdo_py.support.values import OTHER_DIVISORS, ValueKind

JUMP = Instructions(*(np.array([each]) for each in (0, 2, Kind.CONDITIONAL, 0, 0)))


def probed_from_its_start(trips, bursts):
    """The worst case: every burst begins just as the loop is entered."""
    chance, tally = random.Random(1), Tally(Site(SiteKind.DIRECTION, 0, (), lambda way: way != 0))
    tally.is_in_short_loop = True
    for _ in range(bursts):
        hits = round(tally.wanted_hits * chance.uniform(0.8, 1.2))
        tally.add([np.arange(1, hits + 1) % trips])
    keys, rows = zip(*tally.rows(None), strict=True)
    table = CountTable([(0, *key) for key in keys], {c: [r[c] for r in rows] for c in rows[0]})
    _, (taken,), (passes,), _ = estimate_directions(
        JUMP, Placed(np.zeros((1, len(table)), int), table)
    )
    return 1 / (1 - taken), passes


@pytest.mark.parametrize("trips", [2, 3, 5, 8, 13, 20, 40, 100])
def test_trip_counts_have_no_bias_from_where_bursts_start(trips):
    assert probed_from_its_start(trips, 60)[0] == pytest.approx(trips, rel=0.08)


def test_repeating_a_burst_does_not_prove_that_a_long_loop_never_ends():
    _, passes = probed_from_its_start(10 * MOST_HITS, 50)
    assert MOST_HITS <= passes < 10 * MOST_HITS


@pytest.mark.parametrize(
    ("divisors", "kept"),
    [
        ([[37] * 10] * 3 + [[5] * 10], {37: 30, OTHER_DIVISORS: 10}),
        ([[37] * 5 + [5] * 5] * 4, {OTHER_DIVISORS: 40}),
        ([[37] * 13, [5] * 11], {OTHER_DIVISORS: 24}),
        ([[2**16 + 1] * 10] * 4, {OTHER_DIVISORS: 40}),
    ],
)
def test_only_a_small_divisor_that_dominates_its_site_is_kept(divisors, kept):
    tally = Tally(Site(SiteKind.DIVISION, 0, ()))
    for burst in divisors:
        tally.add([np.full(len(burst), 123_456_789), np.array(burst)])
    keys, rows = zip(*tally.rows(None), strict=True)
    table = CountTable(keys, {"samples": [row["samples"] for row in rows]})
    found = zip(table.keys.tolist(), table["samples"].tolist(), strict=True)
    assert {number: n for (kind, number), n in found if kind == ValueKind.DIVISOR} == kept


@pytest.mark.parametrize("hit_ns", [1_000, 5_000, 50_000])
@pytest.mark.parametrize("busy_cpus", [0.1, 1, 64])
def test_the_budget_follows_the_measured_cost_of_a_hit(monkeypatch, hit_ns, busy_cpus):
    now, spent = 0.0, 0.0
    monkeypatch.setattr(budget.time, "monotonic", lambda: now)
    account = budget.Budget(0.02, 128, is_always_crowded=False)
    while now * min(busy_cpus, 1) < 20:
        now += (rest := account.rest_seconds())
        account.earn(busy_cpus * rest, 1)
        while account.credit_ns > 0:
            account.pay_for_bursts(1, np.arange(30, dtype=np.uint64) * np.uint64(hit_ns))
            spent += (30 + budget.ARMING_HITS) * hit_ns / 1e9
    assert spent / now / min(busy_cpus, 1) == pytest.approx(0.02, rel=0.02)
