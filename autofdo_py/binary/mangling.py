"""Rebuilding the linkage name that GCC's DWARF leaves out for a C++ function local to its unit.

This covers the Itanium ABI's plain functions, members and constructors, whose parameters are
built-in types, classes, pointers and references. Templates, operators and lambdas are not rebuilt.
"""

import numpy as np

from autofdo_py.binary.dwarf import constants as dw
from autofdo_py.binary.dwarf.entries import Entry
from autofdo_py.binary.errors import FormatError

_BUILT_IN = {
    "bool": "b", "char": "c", "signed char": "a", "unsigned char": "h", "wchar_t": "w",
    "short int": "s", "short unsigned int": "t", "int": "i", "unsigned int": "j",
    "long int": "l", "long unsigned int": "m", "long long int": "x", "long long unsigned int": "y",
    "__int128": "n", "__int128 unsigned": "o", "float": "f", "double": "d", "long double": "e",
    "char8_t": "Du", "char16_t": "Ds", "char32_t": "Di",
}  # fmt: skip
_INDIRECT = {"pointer_type": "P", "reference_type": "R", "rvalue_reference_type": "O"}
_QUALIFIERS = {"restrict_type": "r", "volatile_type": "V", "const_type": "K", "typedef": ""}
_NAMED = {"namespace", "structure_type", "class_type", "union_type", "enumeration_type"}
_ANONYMOUS = "12_GLOBAL__N_1"
_MAX_LINKS = 32


class _NotCoveredError(Exception):
    pass


def local_linkage_name(function: Entry) -> str | None:
    """The name that a compiler gives a function with no linkage name, or None if we cannot tell."""
    try:
        origins = [function]
        while len(origins) < _MAX_LINKS and (origin := origins[-1].follow(dw.AT_ABSTRACT_ORIGIN)):
            origins.append(origin)
        declaration = origins[-1]
        # With LTO, only the unit of the declaration tells the language.
        if not declaration.unit.root_string(dw.AT_PRODUCER).startswith("GNU C++"):
            return declaration.name
        # A member of a class in a type unit is declared here without its parameters.
        lists = (list(origin.children()) for origin in reversed(origins[1:]))
        return _Mangler().function(declaration, next(filter(None, lists), []))
    except (_NotCoveredError, FormatError):  # such as a type in a type unit
        return None


class _Mangler:
    def __init__(self) -> None:
        self._seen: list[tuple[str, ...]] = []
        """The names and types that a later mention abbreviates, each as its parts."""

    def function(self, entry: Entry, children: list[Entry]) -> str:
        _parts(entry.follow(dw.AT_TYPE))  # One from the standard library can add a tag to the name.
        scopes = entry.ancestors()
        prefix = tuple(map(_component, scopes))
        name = entry.name
        if scopes and scopes[-1].tag != "namespace":
            structors = {scopes[-1].name: "C2", f"~{scopes[-1].name}": "D2"}
            own = structors.get(name) or _identifier(name)
        else:
            own = _identifier(name) if _ANONYMOUS in prefix else f"L{_identifier(name)}"
        nested = self._name(prefix)
        qualifiers = parameters = ""
        for child in children:
            if child.tag == "unspecified_parameters":
                parameters += "z"
            elif child.tag == "formal_parameter":
                wrappers, named = _parts(child.follow(dw.AT_TYPE))
                if wrappers and wrappers[0] not in _INDIRECT.values():
                    wrappers = wrappers[1:]  # A qualifier of the parameter itself does not count.
                if dw.AT_ARTIFICIAL not in child.values:
                    parameters += self._type(wrappers, named)
                elif wrappers[:1] == ("P",):  # `this`
                    qualifiers = "".join(wrappers[1:])
        return f"_Z{f'N{qualifiers}{nested}{own}E' if prefix else own}{parameters or 'v'}"

    def _type(self, wrappers: tuple[str, ...], named: tuple[str, ...]) -> str:
        whole = (*wrappers, *named)
        if whole in self._seen:
            return self._abbreviation(whole)
        if wrappers:
            text = wrappers[0] + self._type(wrappers[1:], named)
            self._seen.append(whole)
            return text
        if not named[0][0].isdigit():
            return named[0]
        return f"N{self._name(named)}E" if named[1:] else self._name(named)

    def _name(self, components: tuple[str, ...]) -> str:
        if not components or components in self._seen:
            return self._abbreviation(components) if components else ""
        text = self._name(components[:-1]) + components[-1]
        self._seen.append(components)
        return text

    def _abbreviation(self, parts: tuple[str, ...]) -> str:
        index = self._seen.index(parts)
        return f"S{np.base_repr(index - 1, 36)}_" if index else "S_"


def _parts(entry: Entry | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A type's pointers and qualifiers, outermost first, and the name of what they lead to."""
    wrappers: list[str] = []
    qualifiers = set()
    for _ in range(_MAX_LINKS):
        if entry and entry.tag in _QUALIFIERS:
            qualifiers.add(entry.tag)
        else:
            if joined := "".join(code for tag, code in _QUALIFIERS.items() if tag in qualifiers):
                wrappers.append(joined)
            qualifiers.clear()
            if not entry or entry.tag not in _INDIRECT:
                return tuple(wrappers), _named_type(entry)
            wrappers.append(_INDIRECT[entry.tag])
        entry = entry.follow(dw.AT_TYPE)
    raise _NotCoveredError


def _named_type(entry: Entry | None) -> tuple[str, ...]:
    if entry is None:
        return ("v",)
    if entry.tag == "base_type" and entry.name in _BUILT_IN:
        return (_BUILT_IN[entry.name],)
    return tuple(map(_component, [*entry.ancestors(), entry]))


def _component(entry: Entry) -> str:
    if entry.tag not in _NAMED or entry.name == "std":
        raise _NotCoveredError
    return _ANONYMOUS if entry.tag == "namespace" and not entry.name else _identifier(entry.name)


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise _NotCoveredError
    return f"{len(name)}{name}"
