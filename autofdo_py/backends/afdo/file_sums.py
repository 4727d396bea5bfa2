"""The running sum of profile files, of which only one is in memory at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.floors import COLD, remove_floors
from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.metadata import Metadata, Origin
from autofdo_py.backends.afdo.profile_file import ProfileFile
from autofdo_py.backends.afdo.releases import Dialect
from autofdo_py.profile.model import Function, Instance, SourceProfile, without_columns
from autofdo_py.profile.names import original_name
from autofdo_py.profile.sums import MeasuredSum

if TYPE_CHECKING:
    from autofdo_py.memprof.memory_profile import MemoryProfile


class ProfileSum:
    """Measured counts add up where a file has them, and otherwise those that GCC reads."""

    def __init__(self) -> None:
        self.measured = MeasuredSum()
        self.written = SourceProfile()
        self.memory: MemoryProfile | None = None
        self._shared_names: set[str] = set()
        """Those that more than one function has in some input."""
        self._samples = Counter[Origin]()

    def add(self, file: ProfileFile, factor: float, rewrite_for: Dialect | None) -> None:
        """Add a file whose floors have been removed, and which must not be used afterwards."""
        profile = _rewritten(file.profile, rewrite_for) if rewrite_for else file.profile
        if file.measured:
            profile = SourceProfile(branches=profile.branches)
            if factor != 1:
                file.measured.scale(factor)
            self.measured.add(file.measured)
        if factor != 1:
            profile.scale(factor)
        self._add_written(profile, file.version)
        for origin in file.metadata.binaries if file.metadata else ():
            self._samples[replace(origin, samples=0)] += origin.samples
        if self.memory is None:
            self.memory = file.memory
        elif file.memory is not None:
            self.memory.add(file.memory)

    def add_adapted(self, file: AfdoFile, release: int) -> None:
        """Add what the measured sum came to for one release."""
        # Reading it back gives what a file of it would, and unshares its instances.
        profile = afdo.decode(afdo.encode(file)).profile
        profile.definitions = file.profile.definitions
        remove_floors(profile, Metadata(release, "", COLD))
        self._add_written(profile, file.version)

    def _add_written(self, profile: SourceProfile, version: int) -> None:
        uses = Counter(function.name for function in profile.functions)
        self._shared_names.update(name for name, count in uses.items() if count > 1)
        if version >= 3:
            _recover_files(profile)
        self.written.absorb(profile)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(sorted(replace(each, samples=n) for each, n in self._samples.items()))

    def finish_written(self) -> SourceProfile:
        """Return the sum, in which files tell apart only the functions that an input did."""
        result = replace(self.written, functions={})
        for function, body in self.written.functions.items():
            key = function if function.name in self._shared_names else Function(function.name)
            result.add_function(key, body)
        return result


def _recover_files(profile: SourceProfile) -> None:
    """A file names a static function's source only if it has a namesake, as another input may."""
    files = defaultdict(set)
    for name, path, _ in profile.definitions:
        files[name].add(PurePath(path).name)
    for function in [f for f in profile.functions if not f.file and len(files[f.name]) == 1]:
        body = profile.functions.pop(function)
        profile.add_function(function._replace(file=min(files[function.name])), body)


def _rewritten(profile: SourceProfile, dialect: Dialect) -> SourceProfile:
    """Give it the names and discriminators that our own files for this release have.

    create_gcov keeps a clone such as `f.part.0` apart, which GCC 10 to 15 would read in place of
    all of `f`.
    """

    def rename(name: str) -> str:
        return dialect.name_read(original_name(name))

    result = replace(profile, functions={})
    for function, body in profile.functions.items():
        body = without_columns(body, dialect.line_mask, dialect.call_mask)
        if ".part." in function.name or ".cold" in function.name:
            body.head = 0
        key = Function(rename(function.name), PurePath(function.file).name)
        _add_renamed(result.body(key), body, rename)
    return result


def _add_renamed(total: Instance, instance: Instance, rename: Callable[[str], str]) -> None:
    total.add_own(Instance(instance.head, instance.counts))
    for location, callees in instance.targets.items():
        for name, count in callees.items():
            total.add_target(location, rename(name), count)
    for (location, function), callee in instance.inlined.items():
        _add_renamed(total.callee(location, Function(rename(function.name))), callee, rename)
