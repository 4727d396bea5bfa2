"""Write the command's man page and shell completions from its parser; `make generated` runs it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import shtab

from autofdo_py.cli import build_parser

ROOT = Path(__file__).resolve().parents[1]
COMPLETIONS = {"bash": "autofdo-py", "zsh": "_autofdo-py", "fish": "autofdo-py.fish"}
_NOT_PATHS = ("ADDRESS", "BOOL", "HZ", "N", "NAME", "PID", "SECONDS", "SHARE", "TIME", "W")


def generated_files() -> dict[Path, str]:
    """What each generated file should hold."""
    parser = build_parser()
    sections = [line for each in _commands(parser) for line in _section(each)]
    page = (ROOT / "man/autofdo-py.1.in").read_text().replace("@COMMANDS@", "\n".join(sections))
    for command in _commands(parser):
        for action in command._actions:
            if action.nargs != 0 and not action.choices and _value(action) not in _NOT_PATHS:
                action.complete = shtab.DIRECTORY if _value(action) == "FOLDER" else shtab.FILE
    return {ROOT / "man/autofdo-py.1": page} | {
        ROOT / "completions" / name: shtab.complete(parser, shell).rstrip() + "\n"
        for shell, name in COMPLETIONS.items()
    }


def _commands(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    """The parsers at the ends of the tree of commands."""
    groups = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    for command in groups[0].choices.values() if groups else ():
        yield from _commands(command)
    if not groups:
        yield parser


def _section(command: argparse.ArgumentParser) -> Iterator[str]:
    """argparse's own usage and help differ by Python release and by the terminal's width."""
    actions = [a for a in command._actions if a.help != argparse.SUPPRESS and a.dest != "help"]
    options = [action for action in actions if action.option_strings]
    words = [f"{a.option_strings[0]} {_value(a)}" for a in options if a.required]
    words += ["[options]"] * any(not action.required for action in options)
    words += [_operand(action) for action in actions if not action.option_strings]
    yield f".SS {_roff(' '.join([command.prog.partition(' ')[2], *words]))}"
    paragraphs = "\n\n".join(filter(None, [command.description, command.epilog])).split("\n\n")
    yield "\n.PP\n".join(_roff(each) for each in paragraphs if each.strip())
    for action in actions:
        names = ", ".join(f"\\fB{_roff(name)}\\fR" for name in action.option_strings)
        value = "" if action.nargs == 0 else f"\\fI{_roff(_value(action))}\\fR"
        yield f".TP\n{' '.join(filter(None, [names, value]))}\n{_roff(action.help % vars(action))}"


def _value(action: argparse.Action) -> str:
    return action.metavar or "|".join(action.choices or [action.dest.upper()])


def _operand(action: argparse.Action) -> str:
    forms = {"*": "[{}...]", "+": "{}...", "?": "[{}]", argparse.REMAINDER: "-- {}..."}
    return forms.get(action.nargs, "{}").format(_value(action))


def _roff(text: str) -> str:
    text = " ".join(text.split()).replace("\\", "\\e").replace("-", "\\-")
    return "\\&" * text.startswith((".", "'")) + text.replace("'", "\\(aq").replace("`", "\\(ga")


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
