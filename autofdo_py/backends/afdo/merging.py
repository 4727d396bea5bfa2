"""Merging profile files: which of them mix, what each one weighs, and their running sum."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from autofdo_py.backends.afdo import format as afdo
from autofdo_py.backends.afdo.adapt import adapt
from autofdo_py.backends.afdo.cold_counts import COLD, hot_threshold, remove_floors, with_floors
from autofdo_py.backends.afdo.format import AfdoFile
from autofdo_py.backends.afdo.profile_file import ProfileFile, encode_profile, read_profile
from autofdo_py.backends.afdo.releases import (
    DIALECTS,
    Dialect,
    check_release,
    name_readers,
    releases_reading,
)
from autofdo_py.backends.afdo.sections import Metadata, Origin
from autofdo_py.profile.model import Function, Instance, SourceProfile, without_columns
from autofdo_py.profile.names import original_name
from autofdo_py.profile.sums import MeasuredSum
from autofdo_py.profile.trees import tables_of
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.output_files import check_writable, replace_files, updating
from autofdo_py.support.paths import StrPath

if TYPE_CHECKING:
    from autofdo_py.memprof.memory_profile import MemoryProfile

MAX_TOTAL = 1 << 63


class MergeError(AutofdoError):
    """The profiles cannot be merged as asked."""


@dataclass(frozen=True)
class Merged:
    """The file that was written."""

    file: ProfileFile
    notes: list[str]
    """What was chosen or left out along the way, for the user to read."""


class _Input(NamedTuple):
    path: StrPath
    version: int
    metadata: Metadata | None
    floor: int
    total: int
    """Of the counts that GCC reads."""
    measured_total: int | None
    """None if the file has no measured section."""
    skipped: tuple[str, ...]


class _Treatment(NamedTuple):
    factor: float
    rewrite_for: Dialect | None = None


class _FileSum:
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
            self.measured.add(file.measured, factor)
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
        # Reading it back gives what a file of it would.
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


def merge_profiles(
    paths: Sequence[StrPath],
    output: StrPath = "fbdata.afdo",
    *,
    weights: Sequence[float] | None = None,
    gcc: int | None = None,
    version: int | None = None,
    add_unlabelled: bool = False,
    allow_empty: bool = False,
    extensions: bool = True,
    binaries: Sequence[StrPath] = (),
    debug_dirs: Sequence[StrPath] = (),
    jobs: int | None = None,
) -> Merged:
    """Add up profiles, ours or create_gcov's, and write the sum. It may replace one of them.

    `gcc` is the release that will read it; by default, the newest that an input is for.
    `version` demands a file version and leaves the release open. With `add_unlabelled`, inputs
    that all lack metadata are taken to have one unit, and are not brought to equal totals.
    Inputs that hold nothing at all are an error, unless `allow_empty` is set.
    With `binaries`, which need not have run, each input is first matched to their source, and the
    default release is the one that built them.
    """
    weights = _checked_weights(weights, len(paths))
    check_release(gcc)
    check_writable(Path(output))
    read: Callable[[StrPath], ProfileFile] = read_profile
    stale_notes: dict[StrPath, list[str]] = {}
    if binaries:
        from autofdo_py.backends.afdo.rematching import Rematcher

        rematcher = Rematcher(binaries, debug_dirs, jobs)
        read, stale_notes, gcc = rematcher.read, rematcher.notes, gcc or rematcher.release
    with updating(Path(output)):
        # Nearly always the inputs are alike, and this first reading is the only one.
        plain = [_Treatment(weight) for weight in weights]
        total, inputs = _add_up(paths, plain, read)
        telling = [each for each in inputs if each.total] or inputs
        if not (telling[0].total or total.memory or allow_empty):
            raise MergeError("no input has any counts; record the program while it does its work")
        version = _common_version(telling, DIALECTS[gcc].file_version if gcc else version)
        gcc = gcc or _release(telling, version)
        units = {each.metadata.unit if each.metadata else "" for each in telling}
        unit = min(units) if len(units) == 1 else ""
        alike = bool(unit) or (add_unlabelled and not any(each.metadata for each in telling))

        is_measured = all(each.measured_total for each in telling)
        sizes = [(each.measured_total or 0) if is_measured else each.total for each in inputs]
        treatments = [
            _Treatment(
                weight * (1 if alike or not size else max(sizes) / size), _rewrite(each, gcc)
            )
            for each, size, weight in zip(inputs, sizes, weights, strict=True)
        ]
        if treatments != plain:
            _require_rereadable(paths)
            total, _ = _add_up(paths, treatments, read)
        file, notes = _finish(total, version, gcc, telling)
        metadata = Metadata(gcc, unit, COLD, total.origins) if gcc else None
        file = replace(file, metadata=metadata, memory=total.memory)
        replace_files({Path(output): encode_profile(file, extensions)})
    return Merged(file, [*chain(*stale_notes.values()), *_notes(inputs, gcc, alike), *notes])


def _checked_weights(weights: Sequence[float] | None, inputs: int) -> Sequence[float]:
    if not inputs:
        raise MergeError("there is no profile to merge")
    if weights is None:
        return [1] * inputs
    if len(weights) != inputs:
        raise MergeError(f"give one weight for each profile: {inputs}, and not {len(weights)}")
    if wrong := [weight for weight in weights if not 0 < weight < math.inf]:
        raise MergeError(f"the weight {wrong[0]:g} is not a positive number")
    return list(map(float, weights))


def _add_up(
    paths: Sequence[StrPath],
    treatments: Sequence[_Treatment],
    read: Callable[[StrPath], ProfileFile],
) -> tuple[_FileSum, list[_Input]]:
    total, inputs, room = _FileSum(), [], float(MAX_TOTAL)
    for path, treatment in zip(paths, treatments, strict=True):
        file = read(path)
        floor = remove_floors(file.profile, file.metadata)
        totals = file.profile.total, file.measured.total if file.measured else None
        each = _Input(path, file.version, file.metadata, floor, *totals, file.skipped)
        size = tables_of(file.measured).largest_sum if file.measured else each.total
        room -= size * treatment.factor
        if room <= 0:
            raise MergeError(f"the counts of {path} would overflow; use smaller weights")
        inputs.append(each)
        total.add(file, *treatment)
    return total, inputs


def _common_version(inputs: list[_Input], wanted: int | None) -> int:
    """A profile with measured counts can be written in any version, as can one with no counts."""
    fixed = [each for each in inputs if each.total and not each.measured_total]
    for each in fixed:
        if each.version != (wanted or fixed[0].version):
            other = "the output is to be" if wanted else f"{fixed[0].path} is"
            raise MergeError(
                f"{each.path} is {_describe(each.version)} and {other} "
                f"{_describe(wanted or fixed[0].version)}, which do not mix; it has no measured "
                "counts to rewrite, so convert its recording again"
            )
    return wanted or max(each.version for each in fixed or inputs)


def _release(inputs: list[_Input], version: int) -> int | None:
    """The newest that an input is for, among those that read the version."""
    readers = releases_reading(version)
    releases = {each.metadata.gcc for each in inputs if each.metadata}
    is_needed = any(each.measured_total for each in inputs)
    return max(releases.intersection(readers), default=readers[-1] if is_needed else None)


def _describe(version: int) -> str:
    return f"file version {version} ({name_readers(version)})"


def _rewrite(each: _Input, gcc: int | None) -> Dialect | None:
    """The dialect to rewrite an input in, unless that release reads it well as it is."""
    if not (gcc and each.total) or each.measured_total:
        return None
    dialect, own = DIALECTS[gcc], DIALECTS.get(each.metadata.gcc) if each.metadata else None
    return None if own and own.line_mask <= dialect.line_mask else dialect


def _require_rereadable(paths: Sequence[StrPath]) -> None:
    for path in paths:
        if not Path(path).is_file():
            raise MergeError(f"unlike profiles are read twice, so save {path} in a file first")


def _finish(
    total: _FileSum, version: int, gcc: int | None, inputs: list[_Input]
) -> tuple[ProfileFile, list[str]]:
    measured = total.measured.finish()
    measured_total = measured.total
    if measured_total + total.written.total >= MAX_TOTAL:
        raise MergeError("the counts would overflow; use smaller weights")
    notes: list[str] = []
    if gcc and measured_total:
        file, notes = adapt(measured, gcc)
        if all(each.measured_total for each in inputs):
            file.profile.branches = total.written.branches
            return ProfileFile(version, file.profile, file.hot_threshold, measured=measured), notes
        total.add_adapted(file, gcc)
    profile = total.finish_written()
    if inputs[0].total and not any(body.largest > COLD for body in profile.functions.values()):
        raise MergeError("no count would be left that GCC takes for hot; use larger weights")
    dialect = DIALECTS[gcc or releases_reading(version)[-1]]
    # The older releases were told what is cold by counts that are gone, so nothing more is cut.
    threshold = hot_threshold(profile) if dialect.reads_hot_threshold else COLD + 1
    if gcc or any(each.floor for each in inputs):
        profile = with_floors(profile, dialect, threshold)
    return ProfileFile(version, profile, threshold * dialect.reads_hot_threshold), notes


def _notes(inputs: list[_Input], gcc: int | None, alike: bool) -> Iterator[str]:
    telling = [each for each in inputs if each.total]
    releases = sorted({each.metadata.gcc for each in telling if each.metadata})
    if len({bool(each.measured_total) for each in telling}) > 1:
        bare = next(each.path for each in telling if not each.measured_total)
        yield f"{bare} has no measured counts, so the output has none either"
    if not alike and len(telling) > 1:
        yield "brought the inputs to equal totals, since their units differ or are unknown"
    if len(releases) > 1:
        yield f"the inputs are for GCC {', '.join(map(str, releases))}; the output is for {gcc}"
    if skipped := sorted({tag for each in inputs for tag in each.skipped}):
        yield f"left out sections that only a newer autofdo-py knows: {', '.join(skipped)}"
    if not telling:
        yield "warning: no input has any counts"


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
