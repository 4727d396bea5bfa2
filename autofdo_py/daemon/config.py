"""The daemon's settings, from a TOML file and the command line."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath
from autofdo_py.support.quantities import parse_duration, parse_percentage, parse_size

SHORTEST_WINDOW, LONGEST_WINDOW = 0.05, 3600
SMALLEST_DUTY = 0.001
SMALLEST_STORE = 1 << 20
_MAX_FILE_BYTES = 1 << 20


class ConfigError(AutofdoError):
    """A setting is unknown, or has a value that cannot be used."""


@dataclass(frozen=True)
class Config:
    """The fields are the keys of the file. Times are in seconds and sizes in bytes."""

    store: Path
    binaries: tuple[str, ...] = ()
    """Paths, file names or shell patterns; with none, every binary is kept."""
    cgroup: Path | None = None
    window: float = 10
    duty: float = 0.1
    """The share of the time that is sampled."""
    pmu: str = "auto"
    event: str | None = None
    frequency: int | None = None
    period: int | None = None
    overhead: float | None = None
    """The share of a busy machine, over windows and pauses; by default, a tenth of `duty`."""
    probes: bool = True
    max_age: float = 14 * 86400
    max_size: int = 1 << 30
    metrics: tuple[str, int] | None = None
    """The address and port at which to serve Prometheus metrics."""


def load_config(
    path: StrPath | None = None, overrides: Mapping[str, object] | None = None
) -> Config:
    """Read a file, if one is given, and let `overrides`, in the file's own terms, replace it."""
    settings = _parse_all(_read_toml(Path(path)), f"{path}: ") if path else {}
    given = _parse_all(overrides or {}, "")
    if given.keys() & {"frequency", "period"}:
        settings |= {"frequency": None, "period": None}
    settings |= given
    if "store" not in settings:
        raise ConfigError('no store is named; give --store FOLDER, or store = "FOLDER" in --config')
    if settings.get("frequency") and settings.get("period"):
        raise ConfigError("frequency and period are both set; keep one")
    return Config(**settings)


def _read_toml(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MiB, too large for a configuration")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read the configuration {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from error


def _parse_all(values: Mapping[str, object], origin: str) -> dict[str, Any]:
    settings = {}
    for key, value in values.items():
        if key not in _PARSERS:
            raise ConfigError(f"{origin}{key} is not a setting; those are {', '.join(_PARSERS)}")
        try:
            settings[key] = _PARSERS[key](value)
        except ValueError as error:
            raise ConfigError(f"{origin}{key}: {error}") from error
    return settings


def _text(value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"{value!r} is not a name in quotes")
    return value


def _path(value: object) -> Path:
    return Path(_text(value))


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise ValueError(f'{value!r} is not a list such as ["/srv/app/bin/server"]')
    return tuple(map(_text, value))


def _window(value: object) -> float:
    if not SHORTEST_WINDOW <= (seconds := parse_duration(str(value))) <= LONGEST_WINDOW:
        raise ValueError(f"{value} is not between {SHORTEST_WINDOW} and {LONGEST_WINDOW} seconds")
    return seconds


def _duty(value: Any) -> float:
    if type(value) not in (int, float) or not SMALLEST_DUTY <= value <= 1:
        raise ValueError(f"{value!r} is not a number from {SMALLEST_DUTY} to 1")
    return float(value)


def _pmu(value: object) -> str:
    from pmu import SOURCES

    if (name := _text(value)) not in ("auto", *SOURCES):
        raise ValueError(f"{value!r} is not one of auto, {', '.join(SOURCES)}")
    return name


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is neither true nor false")
    return value


def _whole(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is not a positive whole number")
    return value


def _max_age(value: object) -> float:
    # A bare 14, meant as days, would empty the store.
    if not str(value)[-1:].isalpha():
        raise ValueError(f'{value!r} has no unit; write an age such as "14d" or "12h"')
    return parse_duration(str(value))


def _max_size(value: object) -> int:
    if (size := parse_size(str(value))) < SMALLEST_STORE:
        raise ValueError(f'{value!r} is less than the least, "1M"')
    return size


def _address(value: object) -> tuple[str, int]:
    host, _, port = str(value).rpartition(":")
    if not (port.isdecimal() and 0 < int(port) < 1 << 16):
        raise ValueError(f'{value!r} is neither a port such as 9464 nor "ADDRESS:PORT"')
    return host.strip("[]") or "127.0.0.1", int(port)


_PARSERS: dict[str, Callable[[object], object]] = {
    "store": _path,
    "binaries": _names,
    "cgroup": _path,
    "window": _window,
    "duty": _duty,
    "pmu": _pmu,
    "event": _text,
    "frequency": _whole,
    "period": _whole,
    "overhead": lambda value: parse_percentage(str(value)),
    "probes": _switch,
    "max_age": _max_age,
    "max_size": _max_size,
    "metrics": _address,
}
