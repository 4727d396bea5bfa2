"""The man pages and completions are current, and work in the programs that read them."""

import runpy

import pytest

from autofdo_py.memprof.mem_info import FIELDS_BY_TAG
from tests.support.tools import ROOT, require_tool, run

COMPLETE = {
    "bash": 'source "$0"; COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); '
    '_shtab_autofdo_py; printf "%s\\n" "${COMPREPLY[@]}"',
    "fish": "source $argv[1]; complete --do-complete $argv[2]",
}


def test_they_match_the_parser():
    files = runpy.run_path(ROOT / "packaging/generate.py")["generated_files"]()
    assert len(files) == 4
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], (
        "run `make generated`"
    )


@pytest.mark.parametrize("page", ["autofdo-py.1", "autofdo-py-profile.5"])
def test_mandoc_finds_no_fault(page):
    found = run(require_tool("mandoc"), "-Tlint", "-Wwarning", ROOT / "man" / page, check=False)
    assert [line for line in found.stdout.splitlines() if "date in the future" not in line] == []


@pytest.mark.parametrize(("shell", "file"), [("bash", "autofdo-py"), ("fish", "autofdo-py.fish")])
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("offl", "offline"),
        ("offline --bra", "--branches"),
        ("run --pmu ti", "timer"),
        ("memprof imp", "import"),
        ("show a.af", "a.afdo"),
    ],
)
def test_completion(tmp_path, shell, file, typed, offered):
    (tmp_path / "a.afdo").touch()
    script = COMPLETE[shell], ROOT / "completions" / file, f"autofdo-py {typed}"
    printed = run(require_tool(shell), "-c", *script, cwd=tmp_path).stdout
    assert [line.partition("\t")[0] for line in printed.splitlines()] == [offered]


def test_completion_in_zsh(tmp_path):
    """zsh completes only at a terminal, which its zpty module provides."""
    script = """
        zmodload zsh/zpty; zpty shell zsh -fi
        zpty -w shell "fpath=(${(q)1} \\$fpath); autoload compinit; compinit -uD"
        zpty -w shell 'autofdo-py() { print "got<$*>" }'
        zpty -w shell $'autofdo-py offl\\t--bra\\t'
        zpty -r shell line '*got<[a-z]*>*'; print -r -- $line
    """
    shell = require_tool("zsh"), "-fc", script, "zsh", ROOT / "completions"
    assert "got<offline --branches>" in run(*shell, cwd=tmp_path, timeout=60).stdout


def test_the_format_page_has_every_memory_field():
    page = (ROOT / "man/autofdo-py-profile.5").read_text()
    table = page.partition("Tag\tField")[2].partition(".TE")[0].replace("\\-", "-")
    listed = set()
    for tags in (line.partition("\t")[0] for line in table.splitlines()[1:]):
        first, is_range, last = tags.partition("-")
        listed.update(range(int(first), int(last) + 1) if is_range else map(int, tags.split(",")))
    assert listed == set(FIELDS_BY_TAG)
