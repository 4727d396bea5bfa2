"""Linkage names: those that GCC looks functions up by, and how people write them."""

import functools
import os
import re
from collections.abc import Sequence
from contextlib import suppress

C_SUFFIXES = {
    *(".c", ".cc", ".cp", ".cpp", ".cxx", ".c++", ".cppm", ".ixx", ".i", ".ii", ".m", ".mm"),
    *(".h", ".hh", ".hp", ".hpp", ".hxx", ".h++", ".tcc", ".tpp", ".txx", ".ipp", ".inl"),
    *(".inc", ".def", ".y", ".yy", ".l", ".ll"),
}
"""Of the files in which C and C++ functions are defined."""

# Clones made after the profile is read. Others, such as f._omp_fn.0, are functions of their own.
_CLONE_SUFFIXES = re.compile(
    r"(\.(part|isra|constprop|lto_priv|cold|localalias|llvm|__part)(\.\d+)?)+$"
)
_THUNK = re.compile(r"^_ZTc?(?:hn?\d+_|vn?\d+_n?\d+_)+")
# Enough of the Itanium mangling to follow its nesting and step over identifiers.
_TOKEN = re.compile(
    r"(?P<length>\d{1,9})|(?P<structor>(?:CI?|D)[0-5])"
    r"|[ST][0-9A-Z]*_|S[a-z]|(?:A|Dv|DF|Ut)\d*_|__\d+_|_\d|L[a-z]n?[0-9a-f]+E"
    r"|(?P<opener>[NIZJXFL]|Ul|D[tT])|D.|.",
    re.DOTALL,
)
_UNIFIED_STRUCTOR = re.compile(r"4(?<=[CDI]4)")
_OPERATOR = re.compile(r"[a-z][a-zA-Z]")
_LITERAL_VALUE = re.compile(r"n?\d+(?=E)")
_LAMBDA_NUMBER = re.compile(r"E\d*_")
_LONGEST = 8192  # the demangler recurses, and a name from a file can nest without end


def original_name(symbol: str) -> str:
    """Strip a symbol of its version and of what cloning added."""
    name = symbol.partition("@")[0]
    return (_CLONE_SUFFIXES.sub("", name) if "." in name else name) or symbol


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def guid(name: str) -> int:
    """LLVM's number for a linkage name."""
    import hashlib

    return int.from_bytes(
        hashlib.md5(os.fsencode(name), usedforsecurity=False).digest()[:8], "little"
    )


def body_names(aliases: list[str]) -> set[str]:
    """The original names of the symbols at one address, less C1 or D1 beside its C2 or D2."""
    names = {original_name(alias) for alias in aliases}
    if len(names) == 1:
        return names
    return {n for n in names if (twin := _with_variant_2(n, "1")) == n or twin not in names}


def symbol_name(aliases: list[str], described: str = "") -> str:
    """Of the symbols at one address, the one with the body, since GCC matches no alias.

    `described` is the function's name in DWARF, where that is known.
    """
    bodies = body_names(aliases)
    return described if described in bodies else min(bodies)


def thunk_target(name: str) -> str:
    """The method that a thunk adjusts `this` for; of any other function, its own name."""
    return _THUNK.sub("_Z", name)


@functools.lru_cache(maxsize=1 << 16)
def standalone_name(name: str) -> str:
    """DWARF calls an inlined constructor C4, or destructor D4; standing alone it is C2 or D2."""
    return _with_variant_2(name, "4") if _UNIFIED_STRUCTOR.search(name) else name


def is_structor(name: str) -> bool:
    """Whether a linkage name is a constructor's or destructor's."""
    return bool(re.search(r"(CI?|D)[0-5]", name) and _variant_position(name))


def _with_variant_2(name: str, variant: str) -> str:
    at = _variant_position(name)
    return f"{name[:at]}2{name[at + 1 :]}" if at and name[at] == variant else name


def _variant_position(name: str) -> int | None:
    """Where the digit is, if the name is a constructor's or destructor's.

    One that is nested in the name is only the scope of a local class or a lambda.
    """
    at = 2 if name.startswith(("_ZN", "_ZZ")) else len(name)
    nesting: list[str] = []
    while token := _next_token(name, at, nesting[-1] if nesting else ""):
        at = token.end()
        if token.lastgroup == "length":
            at += int(token[0])
        elif token.lastgroup == "structor" and nesting == ["N"]:
            return at - 1
        # Outside template arguments, L marks a static name and has no E.
        elif token.lastgroup == "opener" and (
            token[0] != "L" or nesting[-1:] not in (["N"], ["Z"])
        ):
            nesting.append(token[0])
        elif token[0][0] == "E" and nesting and nesting.pop() == "N" and not nesting:
            break
    return None


def _next_token(name: str, at: int, inside: str) -> re.Match[str] | None:
    special = {"N": _OPERATOR, "Ul": _LAMBDA_NUMBER}.get(inside)
    if inside == "L" and name[at - 1] != "L":
        special = _LITERAL_VALUE
    return (special and special.match(name, at)) or _TOKEN.match(name, at)


@functools.lru_cache(maxsize=1 << 16)
def demangled(name: str) -> str:
    """The name itself if it is not a valid mangled one."""
    import pycxxfilt

    with suppress(ValueError):
        if name.startswith(("_Z", "_R")) and len(name) <= _LONGEST:
            return pycxxfilt.demangle(name) or name
    return name
