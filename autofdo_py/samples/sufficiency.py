"""How many samples a profile needs."""

from autofdo_py.samples.counts import SampleKind

SAMPLES_PER_BRANCH_STACK = 10
"""What a branch stack is worth, in samples of one address."""
LEAST_SAMPLES = 100
MIN_SAMPLES = {
    SampleKind.IP: LEAST_SAMPLES,
    SampleKind.SPE: LEAST_SAMPLES,
    SampleKind.BRANCH_STACK: LEAST_SAMPLES // SAMPLES_PER_BRANCH_STACK,
}
"""With fewer, a profile is mostly chance."""
GOOD_SAMPLES = 5_000
"""With fewer, code that matters may look cold."""
