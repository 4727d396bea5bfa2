"""The shell script that GCC runs each step through, and which starts Python where that pays."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.fingerprints import plain_name
from autofdo_py.profile.trees import tables_of
from autofdo_py.support.paths import base_name

SCRIPT_NAME = "if-missing-run-autofdo-py-flags-again"
"""Once the cache is deleted, this name in the shell's error is all that can speak for us."""
SOUGHT_SHARE = 0.001
"""A function with this share of the counts is looked for in sources that had no samples."""

_SIGNS_NAME = "signs-of-hot-code"
_LTO_UNIT = "<artificial>"
# A definition starts in the first column and has no semicolon, unlike a call or a prototype.
_DEFINITION_OR_INCLUDE = r"^[A-Za-z_][^;=]*\([^;]*(\{|/[*/]|$)|^[[:blank:]]*#[[:blank:]]*include"

# Most steps of a build have nothing to gain from the profile, and should not wait for Python.
_SCRIPT = """\
# Written by `autofdo-py flags`. GCC runs each step of a build through this.
case ${{1##*/}} in
    cc1 | cc1plus | f951) ;;
    collect2)
        # CMake learns the system's library folders from the linker's line in `gcc -v`, and passes
        # over the one that starts with this script.
        case $* in *CompilerABI*) printf ' "%s"' "$@" >&2 && echo >&2 ;; esac
        exec "$@" ;;
    *) exec "$@" ;;
esac
level= previous=
for word; do
    [ "$previous" = -o ] || case $word in
        - | /dev/stdin | /dev/fd/* | -E | -fsyntax-only | --output-pch* | -fprofile-generate* | \\
            -fprofile-arcs | -fprofile-use* | -fauto-profile*) exec "$@" ;;
        -O*) level=$word ;;
        -*) ;;
        *) [ -p "$word" ] && exec "$@" ;;  # a pipe cannot be read twice
    esac
    previous=$word
done
case $level in '' | -O0) exec "$@" ;; esac
units={units}
may_have_counts() {{
    # The name of a preprocessed source need not be that of the original.
    case $1 in *.i | *.ii) return ;; esac
    case $units in *"/${{1##*/}}/"*) return ;; esac
    LC_ALL=C grep -ahE {definition_or_include} -- "$1" | LC_ALL=C grep -qFf "${{0%/*}}/{signs}"
    [ $? != 1 ]  # without grep, we cannot tell
}} 2>/dev/null
previous= is_wanted={tries_every_unit}
# Fortran has no one way to spell a definition.
[ "${{1##*/}}" = f951 ] && is_wanted=yes
for word; do
    [ "$is_wanted" ] && break
    case $previous in
        '' | -o) ;;  # the compiler itself, and its output
        *) [ -f "$word" ] && may_have_counts "$word" && is_wanted=yes ;;
    esac
    previous=$word
done
[ "$is_wanted" ] || exec "$@"
if ! [ -x {python} ] || ! [ -r {this_module} ]; then
    echo "autofdo-py: warning: compiling without the profile: autofdo-py has moved" >&2
    exec "$@"
fi
# The build's settings for its own Python must not reach ours, nor ours change GCC's locale.
PYTHONHOME= PYTHONWARNINGS= PYTHONOPTIMIZE= PYTHONDONTWRITEBYTECODE= PYTHONCOERCECLOCALE=0 \\
    PYTHONPATH={package_parent} \\
    exec {python} -P -m autofdo_py.backends.gcda.wrapper "${{0%/*}}/profile.afdo" {settings} "$@"
"""


def script_files(
    measured: SourceProfile, settings: Sequence[str], tries_every_unit: bool
) -> dict[str, bytes]:
    """The script and what it reads, by name. `settings` are for `wrapper.main`."""
    tries_every_unit |= not measured.units or not measured.units.isdisjoint({_LTO_UNIT, ""})
    script = _SCRIPT.format(
        units=shlex.quote(f"/{'/'.join(sorted(measured.units))}/"),
        tries_every_unit="yes" * tries_every_unit,
        definition_or_include=shlex.quote(_DEFINITION_OR_INCLUDE),
        signs=_SIGNS_NAME,
        package_parent=shlex.quote(str(Path(__file__).parents[3])),
        python=shlex.quote(sys.executable),
        this_module=shlex.quote(__file__),
        settings=shlex.join(settings),
    )
    return {SCRIPT_NAME: os.fsencode(script), _SIGNS_NAME: _signs_of_hot_code(measured)}


def _signs_of_hot_code(measured: SourceProfile) -> bytes:
    """Strings for grep, which show hot code in a file of another name.

    A renamed or split file still defines hot functions, and a unity build includes their files.
    """
    tables = tables_of(measured)
    totals = np.bincount(tables.instances.function[tables.counts.instance], tables.counts.count)
    hot = tables.functions_at(np.flatnonzero(totals > SOUGHT_SHARE * totals.sum()))
    names, signs = {standalone_name(name) for name, _ in hot}, set()
    for name, path, _ in measured.definitions:
        if name in names and base_name(path) in measured.units:
            signs |= {base_name(path) + closing for closing in '">'}
            if (word := plain_name(name)).isidentifier() and word != "main":
                signs |= {f"{word}(", f"{word} ("}
    return os.fsencode("".join(f"{sign}\n" for sign in sorted(signs)))
