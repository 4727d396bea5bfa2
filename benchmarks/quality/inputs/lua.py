"""Lua programs: a generated text, followed by a script that works on it."""

from pathlib import Path

from . import logs, markdown


def _program(script: str, text: str) -> str:
    return f"local text = [==[\n{text}]==]\n" + Path(__file__).with_name(script).read_text()


def traffic() -> str:
    """A report on an access log: parsing, grouping, sorting and formatting."""
    return _program("traffic.lua", logs.web_server().partition("\n\n")[2])


def spelling() -> str:
    """A spelling checker: a trie of words, edit distances and suggestions."""
    return _program("spelling.lua", markdown.discussion())
