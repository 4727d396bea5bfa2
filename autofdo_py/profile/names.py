"""The names under which GCC looks functions up."""

import re

# Clones made after the profile is read. Others, such as f._omp_fn.0, are functions of their own.
_CLONE_SUFFIXES = re.compile(
    r"(\.(part|isra|constprop|lto_priv|cold|localalias|llvm|__part)(\.\d+)?)+$"
)
# Enough of the Itanium mangling to step over identifiers, which can hold anything.
_TOKEN = re.compile(r"[STA][0-9A-Z]*_|L[a-z]n?\d+E|[CD][0-4]|\d{1,6}|Z")


def original_name(symbol: str) -> str:
    """Strip a symbol of its version and of what cloning added."""
    return _CLONE_SUFFIXES.sub("", symbol.partition("@")[0]) or symbol


def symbol_name(aliases: list[str], described: str = "") -> str:
    """Of the symbols at one address, the one with the body, since GCC matches no alias.

    `described` is the function's name in DWARF, where that is known.
    """
    names = {original_name(alias) for alias in aliases}
    bodies = {name for name in names if _with_variant_2(name, "1") not in names - {name}}
    return described if described in bodies else min(bodies)


def standalone_name(name: str) -> str:
    """DWARF calls an inlined constructor C4, or destructor D4; standing alone it is C2 or D2."""
    return _with_variant_2(name, "4") if "C4" in name or "D4" in name else name


def _with_variant_2(name: str, variant: str) -> str:
    at = 3 if name.startswith("_ZN") else len(name)
    # Z opens a local name, and a constructor in there is only the scope of something else.
    while (token := _TOKEN.search(name, at)) and token[0] != "Z":
        if token[0][0] in "CD":
            return (
                f"{name[: token.end() - 1]}2{name[token.end() :]}"
                if token[0][1] == variant
                else name
            )
        at = token.end() + (int(token[0]) if token[0].isdigit() else 0)
    return name
