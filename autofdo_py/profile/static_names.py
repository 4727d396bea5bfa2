"""Telling static functions apart: by the base name of their file, or else by its whole path."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from os.path import commonprefix

from autofdo_py.profile.model import Definition, Function
from autofdo_py.profile.names import standalone_name
from autofdo_py.support.paths import base_name

_UNIT_SUFFIXES = ".c", ".cc", ".cpp", ".cxx", ".C"


def with_base_names(
    functions: Iterable[Function], definitions: Iterable[Definition]
) -> list[Function]:
    """Cut the paths of the functions' files, except where that would mix different functions."""
    namesakes: dict[tuple[str, str], list[Definition]] = defaultdict(list)
    for each in definitions:
        namesakes[each.name, base_name(each.path)].append(each)
    ambiguous = {key for key, same in namesakes.items() if len(same) > 1 and not _is_one_file(same)}

    def shortened(function: Function) -> Function:
        file = base_name(function.file)
        is_ambiguous = (standalone_name(function.name), file) in ambiguous
        return function if is_ambiguous else Function(function.name, file)

    return [shortened(function) if function.file else function for function in functions]


def _is_one_file(definitions: Collection[Definition]) -> bool:
    """Whether definitions of one name, in files of one base name, are all in the same file.

    A header may be reached by several paths, through links or as an installed copy.
    """
    paths = {each.path for each in definitions}
    if len(paths) > 1 and min(paths).endswith(_UNIT_SUFFIXES):
        return False
    lines = [{each.line for each in definitions if each.path == path} for path in paths]
    return bool(set.intersection(*lines))


def other_files(measured_paths: Iterable[str], own_paths: Iterable[str]) -> set[str]:
    """The measured sources that have the base name of one of ours, but are not the most like it.

    Paths are compared from their ends, since the project may have been built in another folder.
    """
    namesakes = defaultdict(list)
    for path in measured_paths:
        if path.endswith(_UNIT_SUFFIXES):
            namesakes[base_name(path)].append(path)
    candidates, likeliest = set[str](), set[str]()
    for own in own_paths:
        paths = namesakes[base_name(own)]
        shared = {
            path: len(commonprefix([p.split("/")[::-1] for p in (own, path)])) for path in paths
        }
        candidates.update(paths)
        likeliest.update(path for path in paths if shared[path] == max(shared.values()))
    return candidates - likeliest
