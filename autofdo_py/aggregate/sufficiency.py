"""How many samples a profile needs."""

from autofdo_py.aggregate.counts import SampleKind

SAMPLES_PER_BRANCH_STACK = 10
"""What a branch stack is worth, in samples of one address."""
_LEAST = 100
MIN_SAMPLES = {
    SampleKind.IP: _LEAST,
    SampleKind.SPE: _LEAST,
    SampleKind.BRANCH_STACK: _LEAST // SAMPLES_PER_BRANCH_STACK,
}
"""With fewer, a profile is mostly chance."""
GOOD_SAMPLES = 5_000
"""With fewer, code that matters may look cold."""
