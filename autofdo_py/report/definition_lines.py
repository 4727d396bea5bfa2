"""Reading just enough C or C++ to tell where a function's definition starts and ends."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

from autofdo_py.profile.name_search import short_name

_NOT_CODE = re.compile(
    r"""//.*|/\*.*?\*/|(?P<unclosed>/\*.*)|(?P<literal>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])')"""
)
_LAMBDA_NAMES = ("operator()", "_FUN", "__invoke")
_LAMBDA = re.compile(r"(?<![\w\])])\[|\breturn\[")
_LAST_PART = re.compile(r"(?:^|::)(operator\b(?:(?!::operator\b).)*|[^:]*)$")
_MACRO_CALL = re.compile(r"\b[A-Z_][A-Z\d_]+\s*\(")


def function_code(lines: Iterable[str]) -> list[str]:
    """The lines up to a function's closing brace, without comments or the insides of literals."""
    body, depth = [], 0
    for code, following in pairwise(chain(_without_comments(lines), [""])):
        body.append(code)
        depth += code.count("{") - code.count("}")
        is_initialiser = following.lstrip().startswith(("{", ","))  # as in `: size{0}`
        if depth <= 0 and (code.endswith(";") or (code.endswith("}") and not is_initialiser)):
            break
    return body


def defines(body: list[str], name: str) -> bool:
    """Whether the first line names the function as its definition would."""
    # GCC places a member at the start of its qualified name, which may go on in the next line.
    code = "".join(body[: 2 if body[0].endswith("::") else 1])
    qualified = short_name(name)
    last = match[1] if (match := _LAST_PART.search(qualified)) else ""
    if "._omp_fn." in name:
        return "omp" in _words(code)
    if last in _LAMBDA_NAMES and _LAMBDA.search(code):
        return True
    if qualified.startswith("_Z"):  # some of GCC's manglings are unknown to the demangler
        is_named = any(f"{len(word)}{word}" in name for word in _called(code))
    elif operator := re.match(r"operator\b ?(new|delete|\W*)", last):
        is_named = f"operator{operator[1]}" in "".join(code.split())
    else:
        is_named = last.lstrip("~") in re.findall(r"\b(\w+)\s*(?:[(<)]|$)", code)
    return (
        (is_named and not _is_statement(code))
        or _declares_class(code, qualified)
        or _is_made_by_macro(code, qualified)
    )


def _without_comments(lines: Iterable[str]) -> Iterator[str]:
    in_comment = False

    def replacement(match: re.Match[str]) -> str:
        nonlocal in_comment
        in_comment = match.lastgroup == "unclosed"
        return '""' if match.lastgroup == "literal" else ""

    for line in lines:
        yield _NOT_CODE.sub(replacement, "/*" * in_comment + line).rstrip()


def _is_statement(code: str) -> bool:
    """Such as a call of the function, which has moved to where its definition was."""
    return code.endswith(";") and not re.search(r"\{|=\s*default\b", code)


def _declares_class(code: str, qualified: str) -> bool:
    """The members that the compiler writes are placed at their class, or at a `using`."""
    words, parts = _words(code), qualified.replace("~", "").split("::")
    if "using" in words:
        return "::" in code and len(parts) > 1 and parts[-1] == parts[-2]
    return not {"class", "struct", "union"}.isdisjoint(words) and not words.isdisjoint(parts[-2:])


def _is_made_by_macro(code: str, qualified: str) -> bool:
    """`HANDLER(read)` may define `on_read`; and `match(...)`, once renamed, `match_8`."""
    if call := _MACRO_CALL.search(code):
        pieces = _words(code[call.end() :].partition(")")[0])
    else:
        pieces = set() if code[:1].isspace() else _called(code)
    if _is_statement(code) and not _MACRO_CALL.match(code):
        return False
    return any(
        re.search(rf"(?<![a-z]){piece}(?![a-z])", qualified) for piece in pieces if len(piece) > 1
    )


def _called(code: str) -> set[str]:
    return set(re.findall(r"\b(\w+)\s*\(", code))


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", code))
