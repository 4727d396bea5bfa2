"""Finding the source that a profile was made from.

A profile may come from anyone, and a report may go to anyone. So a path in a profile is followed
only to a C or C++ file, and only if that defines the function where the profile says.
To tell that, just enough of the language is read to see where a definition starts and ends.
"""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path, PurePath
from typing import NamedTuple

from autofdo_py.profile.model import Definition
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import C_SUFFIXES
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath, open_regular

MAX_SOURCE_BYTES = 32 << 20
MAX_LINE_LENGTH = 500
CONTEXT_LINES = 8
_MAX_PATH_PARTS = 64
_CACHED_FILES = 64

_NOT_CODE = re.compile(
    r"""//.*|/\*.*?\*/|(?P<unclosed>/\*.*)|(?P<literal>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])')"""
)
_LAMBDA_NAMES = ("operator()", "_FUN", "__invoke")
_LAMBDA = re.compile(r"(?<![\w\])])\[|\breturn\[")
_LAST_PART = re.compile(r"(?:^|::)(operator\b(?:(?!::operator\b).)*|[^:]*)$")
_MACRO_CALL = re.compile(r"\b[A-Z_][A-Z\d_]+\s*\(")


class NoSourceError(AutofdoError):
    """Says why a function's source cannot be shown."""


class Source(NamedTuple):
    """A function's text."""

    path: Path
    first_line: int
    lines: list[str]
    """By offset."""


class SourceFinder:
    """Looks under the given folders for ever shorter ends of a path, and then at the path."""

    def __init__(self, folders: Iterable[StrPath] = ()) -> None:
        self._folders = [Path(folder) for folder in folders]
        for folder in self._folders:
            if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
                raise NoSourceError(f"{folder} is not a folder; --source-dir takes a source tree")
        self._files = functools.cache(lambda path: list(self._find_files(path)))
        self._lines = functools.lru_cache(_CACHED_FILES)(_read_lines)

    def find(self, definitions: Sequence[Definition], offsets: Collection[int]) -> Source:
        """Return the text of a function that has code at these line offsets."""
        if not definitions:
            raise NoSourceError("the profile does not say where it is defined")
        if len(places := _places(definitions)) > 1:
            raise NoSourceError(
                f"the profile adds up {len(places)} functions of this name, "
                f"such as those at {places[0]} and {places[1]}"
            )
        problems = []
        for definition in definitions:
            for path in self._files(definition.path):
                try:
                    return _cut_out(path, self._lines(path), definition, offsets)
                except NoSourceError as problem:
                    problems.append(problem)
        missing = f"there is no file {definitions[0].path}; name its tree with --source-dir"
        raise problems[0] if problems else NoSourceError(missing)

    def _find_files(self, path: str) -> Iterator[Path]:
        parts = PurePath(path.lstrip("/")).parts[-_MAX_PATH_PARTS:]
        moved = (Path(root, *parts[n:]) for root in self._folders for n in range(len(parts)))
        return filter(os.path.exists, (*moved, Path(path)))


def sole_definition(definitions: Sequence[Definition]) -> Definition | None:
    return definitions[0] if len(_places(definitions)) == 1 else None


def _places(definitions: Sequence[Definition]) -> list[str]:
    """One header may have been reached by several paths."""
    return sorted({f"{each.path.rpartition('/')[2]}:{each.line}" for each in definitions})


def _read_lines(path: Path) -> list[str]:
    real = path.resolve()
    # The headers of the C++ library have no suffix.
    if real.suffix.lower() not in C_SUFFIXES and (real.suffix or "include" not in real.parts):
        raise NoSourceError(f"{path} is not a C or C++ source file")
    try:
        with open_regular(real) as fd:
            if (size := os.fstat(fd).st_size) > MAX_SOURCE_BYTES:
                raise NoSourceError(f"{path} is larger than {MAX_SOURCE_BYTES >> 20} MiB")
            data = os.read(fd, size)
    except OSError as error:
        raise NoSourceError(f"cannot read {path}: {error.strerror or error}") from error
    # Bytes split where GCC does; text would also split at a form feed.
    return [line.decode("utf-8-sig", "replace")[:MAX_LINE_LENGTH] for line in data.splitlines()]


def _cut_out(path: Path, lines: list[str], at: Definition, offsets: Collection[int]) -> Source:
    last = min(at.line + max([0, *offsets]) + CONTEXT_LINES, len(lines))
    body = function_code(lines[index] for index in range(at.line - 1, last)) if at.line else []
    changed = f"{path} seems to have changed"
    if not (body and defines(body, at.name)):
        raise NoSourceError(f"{changed}: line {at.line} does not name the function")
    # Offsets outside the body prove nothing: GCC gives some instructions a callee's line.
    if blank := [offset for offset in offsets if 0 < offset < len(body) and not body[offset]]:
        raise NoSourceError(f"{changed}: line {at.line + min(blank)} has a count and no code")
    return Source(path, at.line, lines[at.line - 1 : at.line - 1 + len(body)])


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
