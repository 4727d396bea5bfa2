"""Which profile each source file of a binary was compiled with, from what GCC recorded."""

import functools
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from autofdo_py.backends.afdo.format import ProfileFormatError
from autofdo_py.backends.afdo.profile_file import open_profile
from autofdo_py.backends.recorded_flags import ProfileOption, profile_option, recorded_flags
from autofdo_py.binary.program import Program
from autofdo_py.profile.producer import optimisation_level

_DEFAULT_PROFILE = "fbdata.afdo"


class Usage(Enum):
    """What a build did with a profile. Of a binary's units, the first in this order counts."""

    USED = "used"
    UNKNOWN = "unknown"
    OTHER_PROFILE = "other profile"
    LINK_ONLY = "link only"
    NOT_USED = "not used"


@dataclass(frozen=True)
class BinaryUsage:
    """How one binary was built."""

    path: str
    usage: Usage
    via: str | None
    """The route of most units with that usage, `gcda` or `afdo`."""
    option: str | None
    """The option that named their profile."""
    sources: int
    """The source files whose options GCC recorded."""
    sources_with_profile: int


class UnitUsages:
    """The usage of the profile with this digest by each unit of a binary."""

    def __init__(self, program: Program, digest: str) -> None:
        self._program, self._digest = program, digest
        self._flags = recorded_flags(program)
        self._usage_of_file = functools.cache(self._compare_file)
        self._options = {unit: profile_option(each) for unit, each in self._flags.sources.items()}
        self.by_unit = {unit: self._usage(unit, option) for unit, option in self._options.items()}
        """For each source file whose options were recorded."""

    def summary(self) -> BinaryUsage:
        units = Counter(self.by_unit.values())
        usage = next((each for each in Usage if units[each]), Usage.UNKNOWN)
        options = [self._options[unit] for unit, each in self.by_unit.items() if each is usage]
        at_link = [*filter(None, map(profile_option, self._flags.links.values()))]
        if usage is Usage.NOT_USED and at_link:
            usage, options = Usage.LINK_ONLY, [*at_link]
        option = next(iter(Counter(options).most_common(1)), (None,))[0]
        via, word = (option.via, option.word) if option else (None, None)
        path = self._program.code.path
        return BinaryUsage(path, usage, via, word, units.total(), units[Usage.USED])

    def _usage(self, unit: int, option: ProfileOption | None) -> Usage:
        if not option or optimisation_level(self._program.debug_info.producer(unit)) == "-O0":
            return Usage.NOT_USED
        if option.digest:
            return Usage.USED if option.digest == self._digest else Usage.OTHER_PROFILE
        if option.via == "gcda":  # kept .gcda files do not say what they were made from
            return Usage.UNKNOWN
        name = option.word.partition("=")[2] or _DEFAULT_PROFILE
        return self._usage_of_file(Path(self._program.debug_info.folder(unit), name))

    def _compare_file(self, path: Path) -> Usage:
        """GCC records only the path of such a file, so it must be as it was during the build."""
        try:
            built = Path(self._program.code.path).stat().st_mtime_ns
            if not path.is_file() or path.stat().st_mtime_ns > built:
                return Usage.UNKNOWN
            with open_profile(path) as directory:
                return Usage.USED if directory.digest == self._digest else Usage.OTHER_PROFILE
        except (OSError, ProfileFormatError):
            return Usage.UNKNOWN
