"""The running sum of profile files, of which only one is in memory at a time."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from autofdo_py.formats.gcc_releases import Dialect
from autofdo_py.formats.metadata import Origin
from autofdo_py.formats.profile_file import ProfileFile
from autofdo_py.profile.discriminators import without_discriminators
from autofdo_py.profile.model import Function, Instance, SourceProfile
from autofdo_py.profile.names import original_name

if TYPE_CHECKING:
    from autofdo_py.memprof.model import MemoryProfile


class ProfileSum:
    def __init__(self) -> None:
        self._sum = SourceProfile()
        self._shared_names: set[str] = set()
        """Those that more than one function has in some input."""
        self._samples = Counter[Origin]()
        self.memory: MemoryProfile | None = None

    def add(self, file: ProfileFile, factor: float, rewrite_for: Dialect | None) -> None:
        """Add a file whose floors have been removed, and which must not be used afterwards."""
        profile = _rewritten(file.profile, rewrite_for) if rewrite_for else file.profile
        if factor != 1:
            for instance in profile.walk():
                instance.scale_own(factor)
            profile.branches = {at: n.scaled(factor) for at, n in profile.branches.items()}
        uses = Counter(function.name for function in profile.functions)
        self._shared_names.update(name for name, count in uses.items() if count > 1)
        if file.version >= 3:
            _recover_files(profile)
        self._sum.absorb(profile)
        for origin in file.metadata.binaries if file.metadata else ():
            self._samples[replace(origin, samples=0)] += origin.samples
        if self.memory is None:
            self.memory = file.memory
        elif file.memory is not None:
            self.memory.add(file.memory)

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(sorted(replace(each, samples=n) for each, n in self._samples.items()))

    def finish(self) -> SourceProfile:
        """Return the sum, in which files tell apart only the functions that an input did."""
        result = replace(self._sum, functions={})
        for function, body in self._sum.functions.items():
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
        if not dialect.call_discriminators:
            body = without_discriminators(body, keep_on_lines=dialect.line_discriminators)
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
