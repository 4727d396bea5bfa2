"""All that GCC reads in a profile, as JSON."""

from typing import Any

from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.profile.model import Instance, Location, unpack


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
