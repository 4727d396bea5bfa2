"""Python programs: a script, followed by a call of its `report` with a generated text.

The interpreter has no extension modules, not even `math`, so the scripts import none.
"""

from pathlib import Path

from .. import logs, markdown


def _program(script: str, text: str) -> str:
    return f"{Path(__file__).with_name(script).read_text()}\nresult = report({text!r})\n"


def sessions() -> str:
    """Visits in an access log: parsing, classes, generators, sorting and JSON."""
    return _program("visits.py", logs.web_server().partition("\n\n")[2])


def editing() -> str:
    """An editor's tools: an index, a Huffman code, wrapping and differences."""
    return _program("editor.py", markdown.discussion()[:60_000])
