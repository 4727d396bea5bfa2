import pytest

from autofdo_py.profile.model import BY_TABLE, COLUMN_SHIFT, NOWHERE, BranchCounts, Split, unpack
from autofdo_py.report.line_notes import branch_notes, value_notes
from autofdo_py.support.values import OTHER_DIVISORS, Value, ValueKind
from tests.afdo.profiles import at


def column(number):
    return number << COLUMN_SHIFT | at(1)


@pytest.mark.parametrize(
    ("splits", "notes"),
    [
        (
            {(at(1), at(2), NOWHERE): (1, 9999)},
            ["branch, 10,000 times: <0.1% to 2, >99.9% otherwise"],
        ),
        (
            {(column(4), column(9), at(5)): (30, 10), (column(9), at(2), at(5)): (30, 0)},
            [
                "branch at column 4, 40 times: 25% to 5, 75% otherwise",
                "branch at column 9, 30 times: 100% to 2, 0% to 5",
            ],
        ),
        (  # These copies may test opposite things, so they do not add up.
            {(at(1), at(1), NOWHERE): (9, 1), (at(1), NOWHERE, NOWHERE): (1, 7)},
            ["branch, 10 times: 90% taken", "branch, 8 times: 12.5% taken"],
        ),
        (
            {(at(1), at(n), BY_TABLE): (max(n, 4) * 10, 0) for n in (2, 3, 5, 6, 7, 14)},
            ["jump table, 400 times: 35% to 14, 17.5% to 7, 15% to 6, 12.5% to 5, 20% otherwise"],
        ),
        ({(at(1), at(0), at(3)): (1, 1)}, ["branch, 2 times: 50% to 3, 50% otherwise"]),
        ({(at(1), at(2), at(3)): (0, 0)}, []),
        ({(at(1), at(2), at(3)): (3, 1, 0, 0, True)}, ["branch, ~4 times: ~75% to 2, ~25% to 3"]),
        (  # Probes never saw it taken, whatever was fitted to it and to a rare copy.
            {
                (at(1), at(2), at(3)): (5, 985, 0, 0, True, 990, 0),
                (at(1), at(3), at(2)): (5, 5, 0, 0, True),
            },
            ["branch, ~1,000 times: 100% to 3, 0% to 2"],
        ),
        (  # Only one of two busy copies was probed.
            {(at(1), at(2), at(3)): (500, 500, 0, 0, True, 500, 100)},
            ["branch, ~1,000 times: ~50% to 2, ~50% to 3"],
        ),
    ],
)
def test_branches(splits, notes):
    splits = {Split(*split): BranchCounts(*counts) for split, counts in splits.items()}
    assert branch_notes(splits, lambda position: str(unpack(position)[0])) == notes


def test_values():
    division = {
        Value(ValueKind.DIVISOR, OTHER_DIVISORS): 60,
        Value(ValueKind.DIVISOR, 10): 40,
        Value(ValueKind.POWER_OF_TWO, 0): 100,
        Value(ValueKind.QUOTIENT, 2): 100,
    }
    copy = {Value(ValueKind.SIZE, 1): 5, Value(ValueKind.ALIGNMENT, 8): 5}
    assert list(value_notes({7: division, 3: copy})) == [
        "size at column 3: 100% 1 byte",
        "destination at column 3: 100% aligned to 8",
        "divisor at column 7: 40% equal to 10, 60% otherwise",
        "divisor at column 7: 100% no power of two",
        "quotient at column 7: 100% 2 or more",
    ]
