"""What one or more stores hold in a span of time."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from autofdo_py.daemon.store import Span, Store, StoreError
from autofdo_py.samples.counts import RecordingCounts
from autofdo_py.support.paths import StrPath
from autofdo_py.support.quantities import format_time

_WINDOWS_PER_SUM = 64


@dataclass
class StoredBuild:
    """One build, under all the paths that it ran from."""

    identity: bytes
    """Its build id, or a hash of its code."""
    first: float
    last: float
    samples_by_path: Counter[str] = field(default_factory=Counter)

    @property
    def samples(self) -> int:
        return self.samples_by_path.total()

    @property
    def path(self) -> str:
        """The busiest."""
        return max(sorted(self.samples_by_path), key=self.samples_by_path.__getitem__)


class Catalogue:
    """The windows of some stores that ended from `since` and before `until`, in Unix time."""

    def __init__(
        self, stores: Sequence[StrPath], since: float | None = None, until: float | None = None
    ) -> None:
        self._folders = list({os.path.realpath(folder): folder for folder in stores}.values())
        whole = Span()
        self._span = Span(
            whole.since if since is None else since, whole.until if until is None else until
        )

    def builds(self) -> list[StoredBuild]:
        """The builds, busiest first. It is an error if there are none."""
        if builds := self._builds_in(self._span):
            return builds
        names = ", ".join(map(str, self._folders))
        if not (others := self._builds_in(Span())):
            raise StoreError(
                f"no samples in {names} yet; wait for a window to end, and check which binaries "
                "the daemon keeps"
            )
        first, last = min(each.first for each in others), max(each.last for each in others)
        raise StoreError(
            f"no samples in {names} in that span; there are some from {format_time(first)} to "
            f"{format_time(last)}, so change --since or --until"
        )

    def counts(self, builds: Collection[bytes] | None = None) -> RecordingCounts:
        """The sum of the windows, with the modules of these builds, or of all."""
        total = RecordingCounts()
        for store in self._stores():
            windows = store.windows(self._span, builds)
            while batch := [window.counts for window in islice(windows, _WINDOWS_PER_SUM)]:
                total = RecordingCounts.sum([total, *batch])
        return total

    def _stores(self) -> Iterator[Store]:
        for folder in self._folders:
            with Store(folder) as store:
                yield store

    def _builds_in(self, span: Span) -> list[StoredBuild]:
        builds: dict[bytes, StoredBuild] = {}
        for store in self._stores():
            for identity, path, samples, first, last in store.sightings(span):
                build = builds.setdefault(identity, StoredBuild(identity, first, last))
                build.first, build.last = min(build.first, first), max(build.last, last)
                build.samples_by_path[path] += samples
        return sorted(builds.values(), key=lambda build: (-build.samples, build.identity))
