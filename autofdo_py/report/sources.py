"""Finding the source that a profile was made from.

A profile may come from anyone, and a report may go to anyone. So a path in a profile is followed
only to a C or C++ file, and only if that defines the function where the profile says.
To tell that, just enough of the language is read to see where a definition starts and ends.
"""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path, PurePath
from typing import NamedTuple

from autofdo_py.profile.model import Definition
from autofdo_py.profile.name_search import short_name
from autofdo_py.profile.names import C_SUFFIXES
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath, open_regular

MAX_SOURCE_BYTES = 32 << 20
MAX_LINE_LENGTH = 500
_MAX_PATH_PARTS = 64
_CACHED_FILES = 64

_NOT_CODE = re.compile(
    r"""//.*|/\*.*?\*/|(?P<unclosed>/\*.*)|(?P<literal>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])')"""
)
_INCLUDE = re.compile(r"""\s*#\s*include\s*["<]?([^">\s]+)""")
_RENAMING = re.compile(r"\s*#\s*define\s+(\w+)\s+(\w+)\s*")
_SHARED_NUMBERS = "its body includes {}, so a count may be of the line with the same number there"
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
    included: dict[int, tuple[str, str]]
    """The file and text of the counted lines that only an `#include` in the body can explain."""
    caveat: str
    """Why some counts may stand beside the wrong line; otherwise empty."""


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
                    return self._cut_out(path, definition, offsets)
                except NoSourceError as problem:
                    problems.append(problem)
        missing = f"there is no file {definitions[0].path}; name its tree with --source-dir"
        raise problems[0] if problems else NoSourceError(missing)

    def _cut_out(self, path: Path, at: Definition, offsets: Collection[int]) -> Source:
        lines = self._lines(path)
        body = function_code(islice(lines, at.line - 1, None)) if at.line else []
        changed = f"{path} seems to have changed"
        if not (body and any(defines(body, name) for name in _names_in_source(lines, at.name))):
            raise NoSourceError(f"{changed}: line {at.line} does not name the function")
        text = lines[at.line - 1 : at.line - 1 + len(body)]
        # A profile has no file for a line, so line 7 of an included file counts as line 7 here.
        in_code = (line for line, code in zip(text, body, strict=True) if code)
        includes = [match[1] for match in map(_INCLUDE.match, in_code) if match]
        included: dict[int, tuple[str, str]] = {}
        unread = []
        for name in includes:
            try:
                theirs = self._lines(path.parent / name)
            except NoSourceError:
                unread.append(name)
                continue
            for number, code in enumerate(_without_comments(theirs), 1):
                if code and number - at.line in offsets:
                    included.setdefault(number - at.line, (name, theirs[number - 1]))
        own = {offset for offset, code in enumerate(body) if code and not _is_directive(code)} | {0}
        shared = [*unread, *(name for offset, (name, _) in included.items() if offset in own)]
        # Offsets outside the body prove nothing: GCC gives some instructions a callee's line.
        blank = [n for n in offsets if 0 < n < len(body) and not body[n] and n not in included]
        if blank and not unread:
            raise NoSourceError(f"{changed}: line {at.line + min(blank)} has a count and no code")
        caveat = _SHARED_NUMBERS.format(" and ".join(dict.fromkeys(shared))) if shared else ""
        included = {offset: line for offset, line in included.items() if offset not in own}
        return Source(path, at.line, text, included, caveat)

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


def _names_in_source(lines: list[str], name: str) -> Iterator[str]:
    """After `#define emit regemit`, the source calls `regemit` by another name."""
    yield name
    matches = (_RENAMING.fullmatch(line) for line in lines if name in line)
    yield from (match[1] for match in matches if match and match[2] == name)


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


def _is_directive(code: str) -> bool:
    return code.lstrip().startswith("#")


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
