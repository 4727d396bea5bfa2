"""Dropping discriminators, for readers that have none or number them differently."""

from autofdo_py.profile.model import DISCRIMINATOR_MASK, Instance, Location

LINE_MASK = ~DISCRIMINATOR_MASK


def busiest_by_line(counts: dict[Location, int]) -> dict[Location, int]:
    """The blocks of a line are its parts and not its copies, so they do not add up."""
    return {at & LINE_MASK: counts[at] for at in sorted(counts, key=counts.__getitem__)}


def without_discriminators(instance: Instance, *, keep_on_lines: bool = False) -> Instance:
    """A copy whose inlined calls, and by default whose lines, have none."""
    counts = instance.counts.copy() if keep_on_lines else busiest_by_line(instance.counts)
    result = Instance(instance.head, counts)
    for location, callees in instance.targets.items():
        for name, count in callees.items():
            result.add_target(location if keep_on_lines else location & LINE_MASK, name, count)
    for (location, function), callee in instance.inlined.items():
        folded = without_discriminators(callee, keep_on_lines=keep_on_lines)
        if (
            earlier := result.inlined.setdefault((location & LINE_MASK, function), folded)
        ) is not folded:
            earlier.absorb(folded)
    return result
