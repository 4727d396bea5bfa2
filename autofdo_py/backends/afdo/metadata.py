"""The metadata section: where a profile's counts come from, and what they mean."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from autofdo_py.backends.afdo.format import ProfileFormatError

EXECUTIONS = "executions"


@dataclass(frozen=True, order=True)
class Origin:
    """The samples of one event in one binary."""

    name: str
    """The binary's base name."""
    build_id: str
    """In hexadecimal; empty if there is none."""
    built_by: int
    """The GCC release; 0 for another compiler."""
    event: str
    kind: str
    """Of sample: `branch stack`, `spe` or `ip`."""
    inferred: bool
    """The counts were fitted to the control-flow graph, and not read off branch stacks."""
    samples: int


@dataclass(frozen=True)
class Metadata:
    """What a profile file says of its own making."""

    gcc: int
    """The release that the profile is written for."""
    unit: str
    """Counts of the same unit can be added as they are. Empty if it is unknown."""
    floor: int
    """The count that stands for code that is cold."""
    binaries: tuple[Origin, ...] = ()


def encode(metadata: Metadata) -> bytes:
    return json.dumps(asdict(metadata), sort_keys=True, separators=(",", ":")).encode()


def decode(section: memoryview) -> Metadata:
    """Keys that are unknown are skipped."""
    try:
        values = json.loads(bytes(section))
        origins = tuple(Origin(**_plain_fields(Origin, each)) for each in values["binaries"])
        return Metadata(**_plain_fields(Metadata, values), binaries=origins)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ProfileFormatError(f"its metadata section is damaged: {error!r}") from error


def _plain_fields(record: type[Origin | Metadata], values: dict[str, Any]) -> dict[str, Any]:
    types = {field.name: field.type for field in fields(record) if field.type in (int, str, bool)}
    if wrong := [name for name, wanted in types.items() if type(values[name]) is not wanted]:
        raise TypeError(wrong[0])
    return {name: values[name] for name in types}
