"""A profile in the layout that dump_gcov prints."""

from collections.abc import Callable, Iterator

from autofdo_py.profile.model import (
    DISCRIMINATOR_MASK,
    LINE_SHIFT,
    Instance,
    Location,
    SourceProfile,
)
from autofdo_py.profile.names import demangled


def dump_lines(profile: SourceProfile, demangle: bool) -> Iterator[str]:
    """The functions that have counts, by falling total."""
    spell: Callable[[str], str] = demangled if demangle else str
    totals = {function: body.total for function, body in profile.functions.items()}
    for function in sorted(filter(totals.get, totals), key=lambda each: (-totals[each], each)):
        body = profile.functions[function]
        yield f"{spell(function.name)} total:{totals[function]} head:{body.head}"
        yield from _body_lines(body, "  ", spell)


def _body_lines(instance: Instance, indent: str, spell: Callable[[str], str]) -> Iterator[str]:
    for location, count in sorted(instance.counts.items()):
        targets = sorted(instance.targets.get(location, {}).items(), key=lambda t: (-t[1], t[0]))
        calls = "".join(f"  {spell(name)}:{n}" for name, n in targets)
        yield f"{indent}{_place(location)}: {count}{calls}"
    for location, function in sorted(instance.inlined):
        callee = instance.inlined[location, function]
        yield f"{indent}{_place(location)}: {spell(function.name)} total:{callee.total}"
        yield from _body_lines(callee, indent + "  ", spell)


def _place(location: Location) -> str:
    offset, discriminator = location >> LINE_SHIFT, location & DISCRIMINATOR_MASK
    return f"{offset}.{discriminator}" if discriminator else str(offset)
