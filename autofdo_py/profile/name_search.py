"""The shorter ways to write a function's name, and finding a function by any of them."""

import functools
import re
from collections.abc import Iterator, Sequence

from autofdo_py.profile.names import demangled, original_name, standalone_name
from autofdo_py.support.errors import AutofdoError

_SUGGESTIONS = 3
_SUGGESTED_FROM = 2000  # the hottest; comparing spellings is slow

# The brackets in an operator's name do not nest, and `operator<<T>` is an instance of `operator<`.
_TOKEN = re.compile(
    r"(?P<operator>operator(?:\(\)|\[\]|<=>|<<(?![\w:])=?|<=?|>>?=?|->\*?|[-+*/%^&|~!=,]+| ))"
    r"|\(anonymous namespace\)|->|\[\]"
    r"|(?P<opener>[<(\[{]| \(\.)|(?P<closer>\)(?: const| volatile| &&?)*|[>\]}])|\w+|.",
    re.DOTALL,
)


class FunctionNameError(AutofdoError):
    """A name fits no function of a profile, or several, which are then in `candidates`."""

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = candidates


@functools.lru_cache(maxsize=1 << 15)
def short_name(name: str, *, templates: bool = False) -> str:
    """Demangled and qualified, without return type, parameters or template arguments."""
    kept: list[str] = []
    depth, keeps, is_operator = 0, True, False
    for token in _TOKEN.finditer(demangled(name)):
        if token.lastgroup == "opener":
            keeps = keeps if depth else templates and token[0] == "<"
            depth += 1
        if depth:
            kept += token[0] * keeps
            depth -= token.lastgroup == "closer"
        elif token[0] == " " and not is_operator:
            kept.clear()
        else:
            kept.append(token[0])
            is_operator |= token.lastgroup == "operator"
    return "".join(kept).strip() or name


def resolve(wanted: str, names: Sequence[str], what: str = "function") -> str:
    """The one linkage name, among names that are ranked by interest, that a user means."""
    for exact in (wanted, standalone_name(original_name(wanted))):
        if exact in names:
            return exact
    text = _compact(wanted)
    word = max(re.findall(r"\w+", wanted), key=len, default=text)
    spellings = {name: [*_spellings(name)] for name in names if text and word in demangled(name)}
    matches = [name for name, each in spellings.items() if text in each] or [
        name for name, each in spellings.items() if any(s.endswith(f"::{text}") for s in each)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise FunctionNameError(
            f"{len(matches):,} functions are called {wanted}; give one's full or mangled name",
            matches,
        )
    similar = " or ".join(_similar(wanted, names))
    remedy = f"did you mean {similar}?" if similar else "without --function they are listed"
    raise FunctionNameError(f"the profile has no {what} {wanted}; {remedy}")


def _spellings(name: str) -> Iterator[str]:
    full, start = _compact(demangled(name)), _compact(short_name(name, templates=True))
    signature = full[max(full.find(start), 0) :]
    yield from (full, signature, signature.removesuffix("const"), start)
    yield _compact(short_name(name))


def _compact(text: str) -> str:
    return "".join(text.split())


def _similar(wanted: str, names: Sequence[str]) -> list[str]:
    import difflib

    short = list(dict.fromkeys(map(short_name, names[:_SUGGESTED_FROM])))
    holding = [each for each in short if wanted and wanted.lower() in each.lower()]
    by_end = {each.rpartition("::")[2]: each for each in reversed(short)}
    close = difflib.get_close_matches(short_name(wanted).rpartition("::")[2], by_end)
    return (holding or [by_end[end] for end in close])[:_SUGGESTIONS]
