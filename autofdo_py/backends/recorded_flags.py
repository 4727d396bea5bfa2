"""The options that GCC recorded in a binary's debug information, and the profile that they name."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from autofdo_py.backends.build_flags import CACHE_NAME
from autofdo_py.backends.gcda.wrapper import PROFILE_MARK, USE_COUNTS
from autofdo_py.binary.program import Program
from autofdo_py.profile.producer import Producer

_LINK_PRODUCER = "GNU GIMPLE"
_DIGEST = re.compile(rf"(?:^{PROFILE_MARK}|/{CACHE_NAME}/)([0-9a-f]{{16}})\b")


class RecordedFlags(NamedTuple):
    """Options by unit. Units of other compilers, or of -gno-record-gcc-switches, are absent."""

    sources: dict[int, list[str]]
    """Of each source file that gave code."""
    links: dict[int, list[str]]
    """Of the units that -flto makes when linking, which is too late for GCC to read a profile."""


class ProfileOption(NamedTuple):
    """The option that gave a unit its profile."""

    word: str
    via: str
    """`gcda` or `afdo`."""
    digest: str | None
    """That of the profile, if `autofdo-py flags` made the option."""


def recorded_flags(program: Program) -> RecordedFlags:
    """With -flto, all code is in the link's units, and each source has a unit without any."""
    with_code = set(program.debug_info.units_at(program.functions.starts).tolist())
    recorded = RecordedFlags({}, {})
    for unit, producer in program.debug_info.producers().items():
        flags = re.split(r" (?=-)", producer)[1:] if Producer.of(producer).gcc else []
        if flags and producer.startswith(_LINK_PRODUCER):
            recorded.links[unit] = flags
        elif flags and (unit in with_code or " -flto" in producer):
            recorded.sources[unit] = flags
    return recorded


def profile_option(flags: Iterable[str]) -> ProfileOption | None:
    """The last of a unit's options that names a profile, unless a later one turns it off."""
    found = None
    for word in flags:
        option = word.partition("=")[0]
        via = "afdo" if option.endswith("auto-profile") else "gcda"
        if option in ("-fno-auto-profile", "-fno-profile-use"):
            found = None if found and found.via == via else found
        elif word == USE_COUNTS[0] and found and found.word.startswith(PROFILE_MARK):
            found = found._replace(word=word)
        elif option in ("-fauto-profile", "-fprofile-use"):
            digest = _DIGEST.search(word)
            found = ProfileOption(word, via, digest[1] if digest else None)
    return found
