"""A profile as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from autofdo_py.errors import AutofdoError
from autofdo_py.formats.gcc_releases import DIALECTS
from autofdo_py.formats.gcov import GcovFile
from autofdo_py.profile.model import Function, Instance, Location, SourceProfile, unpack


def headline(file: GcovFile) -> str:
    releases = ", ".join(str(r) for r, d in DIALECTS.items() if d.file_version == file.version)
    return (
        f"file version {file.version} (GCC {releases}), {len(file.profile.functions):,} functions"
    )


def function_rows(profile: SourceProfile) -> list[tuple[str, str, str, str]]:
    """Share, total, entries and name of each function, hottest first."""
    ranked = _ranked(profile)
    whole = sum(total for total, _, _ in ranked) or 1
    return [
        (f"{total / whole:.1%}", f"{total:,}", f"{body.head:,}", _title(function))
        for total, function, body in ranked
    ]


def function_listing(profile: SourceProfile, name: str) -> Iterator[str]:
    """The counts of the functions with this name, with inlined calls indented."""
    bodies = {f: body for f, body in profile.functions.items() if f.name == name}
    if not bodies:
        raise AutofdoError(f"the profile has no function {name}; without --function it lists them")
    for function, body in bodies.items():
        yield f"{_title(function)}: {body.head:,} entries"
        yield from _listing(body, "  ")


def as_json(file: GcovFile) -> dict[str, Any]:
    functions = [
        {"name": function.name, "file": function.file, "head": body.head, **_instance_json(body)}
        for _, function, body in _ranked(file.profile)
    ]
    return {"version": file.version, "hot_threshold": file.hot_threshold, "functions": functions}


def _ranked(profile: SourceProfile) -> list[tuple[int, Function, Instance]]:
    totals = [(body.total, function, body) for function, body in profile.functions.items()]
    return sorted(totals, key=lambda row: (-row[0], row[1]))


def _title(function: Function) -> str:
    return f"{function.name} ({function.file})" if function.file else function.name


def _listing(instance: Instance, indent: str) -> Iterator[str]:
    entries: list[tuple[Location, str, Instance | None]] = []
    for location, count in instance.counts.items():
        targets = sorted(instance.targets.get(location, {}).items(), key=lambda item: -item[1])
        entries.append(
            (location, f"{count:,}" + "".join(f"  {t}: {n:,}" for t, n in targets), None)
        )
    entries += [(at, f"inlined {f.name}", callee) for (at, f), callee in instance.inlined.items()]
    for location, text, callee in sorted(entries, key=lambda entry: unpack(entry[0])):
        offset, discriminator = unpack(location)
        yield f"{indent}{offset:+}{f'.{discriminator}' if discriminator else ''}: {text}"
        if callee:
            yield from _listing(callee, indent + "  ")


def _instance_json(instance: Instance) -> dict[str, Any]:
    def place(location: Location) -> dict[str, int]:
        return dict(zip(("offset", "discriminator"), unpack(location), strict=True))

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
