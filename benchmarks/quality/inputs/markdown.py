"""Markdown pages, separated by form feeds."""

import textwrap
from collections.abc import Callable, Mapping

from .prose import Prose

Block = Callable[[Prose], str]


def _span(r: Prose) -> str:
    text = r.words(1, 3)
    return r.choice(
        (
            f"*{text}*",
            f"**{text}**",
            f"`{r.words(1, 2, '_')}()`",
            f"[{text}]({r.url()})",
            f"[{text}][ref{r.popular(6)}]",
            f'"{text}"',
            f"{text}'s",
            f"<{r.url()}>",
            f"{text} &amp; {r.name()}",
            f"({text} -- {r.popular(900)})",
        )
    )


def _text(r: Prose, sentences: int, markup: float) -> str:
    return " ".join(
        f"{r.word().title()} {_span(r)} {r.words(1, 6)}." if r.random() < markup else r.sentence()
        for _ in range(r.randint(1, sentences))
    )


def _wrapped_paragraph(r: Prose) -> str:
    return textwrap.fill(_text(r, 6, 0.6), 78, break_long_words=False)


def _long_line(r: Prose) -> str:
    return _text(r, 4, 0.3)


def _heading(r: Prose) -> str:
    return f"{'#' * r.randint(1, 3)} {r.words(1, 5).capitalize()}"


def _bullets(r: Prose) -> str:
    return "\n".join(
        f"{r.choice(('', '', '  '))}- {_text(r, 1, 0.5)}" for _ in range(r.randint(2, 7))
    )


def _steps(r: Prose) -> str:
    return "\n".join(f"{step}. {_text(r, 2, 0.4)}" for step in range(1, r.randint(3, 6)))


def _code(r: Prose) -> str:
    lines = [
        f"if ({r.word()} < {r.popular(99)}) {r.word()}({r.words(0, 3, ', ')});"
        for _ in range(r.randint(1, 9))
    ]
    return "\n".join(["```c", *lines, "```"])


def _quotation(r: Prose) -> str:
    return textwrap.indent(_wrapped_paragraph(r), r.choice(("> ", "> ", "> > ")))


def _html(r: Prose) -> str:
    return f'<div class="{r.word()}">\n{r.sentence()}\n</div>'


def _pages(r: Prose, count: int, most_blocks: int, mix: Mapping[Block, int]) -> str:
    def page() -> str:
        kinds = r.choices(list(mix), list(mix.values()), k=r.randint(3, most_blocks))
        references = "".join(f"[ref{n}]: {r.url()}\n" for n in range(1, r.popular(6)))
        return "\n\n".join([*(block(r) for block in kinds), references])

    return "\f".join(page() for _ in range(count))


def manual() -> str:
    """Long, wrapped pages with many headings and listings."""
    mix: dict[Block, int] = {
        _wrapped_paragraph: 10,
        _heading: 4,
        _code: 3,
        _bullets: 3,
        _steps: 1,
        _quotation: 1,
        _html: 1,
    }
    return _pages(Prose("manual"), 70, 90, mix)


def discussion() -> str:
    """Short comments with unwrapped lines and many quotations."""
    mix: dict[Block, int] = {
        _long_line: 12,
        _quotation: 4,
        _bullets: 2,
        _steps: 2,
        _code: 1,
        _heading: 1,
    }
    return _pages(Prose("discussion"), 500, 12, mix)
