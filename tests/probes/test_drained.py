import struct

import numpy as np

from autofdo_py.samples.probes.drained import DISTURBED_NS, Drained
from perfparse.abi import Record
from pmu import RingData

EXIT = struct.pack("=IHH24x", Record.EXIT, 0, 32)
HIT = 1_000_000


def sample(tid, time):
    return struct.pack("=IHH8xQIIQ8x", Record.SAMPLE, 0, 48, 0x1000, 1, tid, time)


def test_only_the_samples_during_a_threads_own_hits_are_discarded():
    early, late, other = sample(1, 5), sample(1, HIT + DISTURBED_NS), sample(2, HIT)
    drained = Drained(
        [
            RingData(0, early + sample(1, HIT - 1) + EXIT + late, b"aux"),
            RingData(3, sample(1, HIT + 1) + other, b""),
        ]
    )
    assert drained.discard_near({1: np.array([HIT], np.uint64), 2: np.zeros(0, np.uint64)}) == 2
    assert drained.chunks() == [RingData(0, early + EXIT + late, b"aux"), RingData(3, other, b"")]
    assert drained.samples == 3
    assert drained.newest(2) == [(0x1000, 1, 1, HIT + DISTURBED_NS), (0x1000, 1, 2, HIT)]


def test_empty_rings():
    drained = Drained([])
    assert (drained.discard_near({}), drained.chunks(), drained.newest(6)) == (0, [], [])
