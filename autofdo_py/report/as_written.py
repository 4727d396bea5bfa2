"""All that GCC reads in a profile, as JSON and in the layout that dump_gcov prints."""

from collections.abc import Callable, Iterator
from typing import Any

from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.profile.model import (
    DISCRIMINATOR_MASK,
    LINE_SHIFT,
    Instance,
    Location,
    SourceProfile,
    unpack,
)
from autofdo_py.profile.names import demangled


def as_json(file: AfdoFile, top: int | None = None) -> dict[str, Any]:
    """The counts as they stand in the file, with the functions by falling total."""
    ranked = sorted(file.profile.functions.items(), key=lambda each: (-each[1].total, each[0]))
    functions = [
        {"name": function.name, "file": function.file, "head": body.head, **_instance_json(body)}
        for function, body in ranked[:top]
    ]
    return {"version": file.version, "hot_threshold": file.hot_threshold, "functions": functions}


def _instance_json(instance: Instance) -> dict[str, Any]:
    def place(location: Location) -> dict[str, int]:
        offset, discriminator = unpack(location)
        return {"offset": offset, "discriminator": discriminator}

    return {
        "total": instance.total,
        "lines": [
            {**place(at), "count": count, "targets": instance.targets.get(at, {})}
            for at, count in instance.counts.items()
        ],
        "inlined": [
            {**place(at), "name": function.name, **_instance_json(callee)}
            for (at, function), callee in instance.inlined.items()
        ],
    }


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
