"""Telling static functions apart: by the base name of their file, or else by its whole path."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from autofdo_py.profile.model import Definition, Function
from autofdo_py.profile.names import standalone_name

_UNIT_SUFFIXES = ".c", ".cc", ".cpp", ".cxx", ".C"


def with_base_names(
    functions: Iterable[Function], definitions: Iterable[Definition]
) -> list[Function]:
    """Cut the paths of the functions' files, except where that would mix different functions."""
    namesakes: dict[tuple[str, str], list[Definition]] = defaultdict(list)
    for each in definitions:
        namesakes[each.name, each.path.rpartition("/")[2]].append(each)
    ambiguous = {key for key, same in namesakes.items() if len(same) > 1 and not _is_one_file(same)}

    def shortened(function: Function) -> Function:
        file = function.file.rpartition("/")[2]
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
