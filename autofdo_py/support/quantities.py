"""Durations, sizes, shares and times as people write them."""

import re
import time

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_NUMBER = r"(\d{1,15}(?:\.\d+)?) ?"


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `15m`, `12h`, `7d` or `2w`."""
    if not (match := re.fullmatch(_NUMBER + "([smhdw]?)", text)) or not float(match[1]):
        raise ValueError(f"{text!r} is not a positive duration such as 30s, 15m, 12h, 7d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


def parse_size(text: str) -> int:
    """Return the bytes in `500M` or `2GiB`; the units are powers of 1024."""
    if not (match := re.fullmatch(_NUMBER + "(?:([KMGT])(?:iB)?)?", text)) or not float(match[1]):
        raise ValueError(f"{text!r} is not a positive size such as 500M or 2G")
    return int(float(match[1]) * _BYTES[match[2] or ""])


def parse_percentage(text: str) -> float:
    """Return the share in `5%`. The sign is needed, as `0.5` could be meant either way."""
    if not (match := re.fullmatch(_NUMBER + "%", text)) or not 0 < float(match[1]) < 100:
        raise ValueError(f"{text!r} is not a percentage between 0 and 100, such as 5%")
    return float(match[1]) / 100


def parse_time(text: str) -> float:
    """Return the Unix time of an age such as `7d`, or of an ISO 8601 date, by default local."""
    from datetime import datetime

    try:
        if text.endswith(tuple("smhdw")):
            return time.time() - parse_duration(text)
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither an age such as 12h or 7d nor a time such as 2026-03-01T14:00"
        ) from None


def format_time(unix_time: float) -> str:
    """Local time, in a form that `parse_time` reads."""
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(unix_time))
