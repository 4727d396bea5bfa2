"""Adding up the measured profiles of binaries, which may each have their own function of a name."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from autofdo_py.profile.model import (
    DISCRIMINATOR_MASK,
    Definition,
    Function,
    Instance,
    SourceProfile,
)

SAME_STATEMENTS = 0.9
"""The share of their statements that two builds of one function have at the same places."""


@dataclass
class _Namesake:
    function: Function
    path: str
    """Where it is defined, if that is known."""
    body: Instance
    owns_body: bool = False

    def is_same_function(self, other: "_Namesake") -> bool:
        if not (self.path and other.path):
            return self.function == other.function
        if self.path == other.path:
            return True
        # One header can be reached by two paths, and one project built in two folders.
        if PurePath(self.path).name != PurePath(other.path).name:
            return False
        ours, theirs = (
            {at | DISCRIMINATOR_MASK for at in each.body.counts} for each in (self, other)
        )
        return len(ours & theirs) >= SAME_STATEMENTS * min(len(ours), len(theirs))

    def add(self, body: Instance) -> None:
        if not self.owns_body:
            first, self.body, self.owns_body = self.body, Instance(), True
            self.body.add(first)
        self.body.add(body)


class MeasuredSum:
    """The profiles that are added are left as they are, but the sum may share parts with them."""

    def __init__(self) -> None:
        self._annotations = SourceProfile()
        self._by_name: dict[str, list[_Namesake]] = defaultdict(list)

    def add(self, profile: SourceProfile) -> None:
        self._annotations.add_annotations(profile)
        paths = defaultdict(list)

        def is_static(at: Definition) -> bool:
            return Function(at.name, at.path.rpartition("/")[2]) in profile.functions

        # An external function takes the first path of its name, which must not be a static one's.
        for name, path, _ in sorted(sorted(profile.definitions), key=is_static):
            paths[name].append(path)
        added = []
        for function, body in profile.functions.items():
            own = (
                p for p in paths[function.name] if function.file in ("", p, p.rpartition("/")[2])
            )
            new = _Namesake(function, next(own, ""), body)
            same = filter(new.is_same_function, self._by_name[function.name])
            if known := max(same, key=lambda each: each.path == new.path, default=None):
                known.add(body)
            else:
                added.append(new)
        for new in added:
            self._by_name[new.function.name].append(new)

    def finish(self) -> SourceProfile:
        result = SourceProfile()
        result.add_annotations(self._annotations)
        for name, namesakes in self._by_name.items():
            files = [each.function.file.rpartition("/")[2] for each in namesakes]
            for each in namesakes:
                clashes = len(files) > 1 and (
                    not each.function.file or files.count(each.function.file.rpartition("/")[2]) > 1
                )
                result.functions[Function(name, each.path) if clashes else each.function] = (
                    each.body
                )
        return result


def add_up(profiles: list[SourceProfile]) -> SourceProfile:
    total = MeasuredSum()
    for profile in profiles:
        total.add(profile)
    return total.finish()
