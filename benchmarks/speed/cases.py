"""What is measured."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.quality.commands import ROOT
from benchmarks.speed.inputs import Inputs, existing
from benchmarks.speed.measuring import Command

AUTOFDO = Path(sys.executable).with_name("autofdo-py")
CORPUS = ROOT.parent / "shared/corpus/perf"
EXAMPLE = ROOT / "fixtures/example"

_API = """import sys, autofdo_py as afdo
converter = afdo.Converter([sys.argv[2]])
afdo.write_profiles(converter.convert(afdo.read_recordings([sys.argv[1]])))"""
# The command would exit with 1, as the binary was built without the profile.
_CHECK = "import sys, autofdo_py; autofdo_py.check_profile(sys.argv[1], sys.argv[2:])"


@dataclass(frozen=True)
class Case:
    """Our command, and the recordings that it reads."""

    ours: Command
    recordings: Sequence[Path] = ()
    binary: Path | None = None
    """Set if the peers can do the same with the one recording."""
    has_branches: bool = True


def _command(*words: object, reads: Sequence[Path] = ()) -> Case:
    return Case(Command([AUTOFDO, *words, *reads]), reads)


def _contested(recording: Path, binary: Path, has_branches: bool = True) -> Case:
    ours = Command([AUTOFDO, "offline", recording, "-b", binary])
    return Case(ours, [recording], binary, has_branches)


def _python(inputs: Inputs, *recordings: Path, options: Sequence[str] = ()) -> Case:
    return _command("offline", "-b", inputs.python, *options, reads=recordings)


def _piped(inputs: Inputs, repeats: int) -> Case:
    parts = inputs.piped(repeats)
    return Case(Command([AUTOFDO, "offline", "-", "-b", inputs.python], parts), parts)


def _api(recording: Path, binary: Path) -> Case:
    return Case(Command([sys.executable, "-c", _API, recording, binary]), [recording])


def _check(profile: Path, binary: Path) -> Case:
    return Case(Command([sys.executable, "-c", _CHECK, profile, binary]))


def _flags(profile: Path) -> Case:
    """The cache is in the working folder, which is deleted afterwards."""
    return Case(
        Command(["sh", "-c", 'XDG_CACHE_HOME=$PWD exec "$@"', "sh", AUTOFDO, "flags", profile])
    )


def _corpus(name: str) -> Path:
    return existing(CORPUS / name, "it is in the testdata of google/autofdo")


CASES: dict[str, Callable[[Inputs], Case]] = {
    "help": lambda _: _command("--help"),
    "test.lbr": lambda _: _contested(_corpus("test.lbr"), _corpus("test.binary")),
    "example": lambda _: _command("offline", EXAMPLE / "tally.data", "-b", EXAMPLE / "tally"),
    "lbr-100m": lambda i: _contested(i.python_lbr("100m"), i.python),
    "lbr-1g": lambda i: _contested(i.python_lbr("1g"), i.python),
    "c++": lambda i: _contested(i.hotspot_lbr(), i.hotspot),
    "timer": lambda i: _contested(i.python_timer(), i.python, has_branches=False),
    "processes": lambda i: _contested(i.python_processes(), i.python, has_branches=False),
    "states-1k": lambda i: _contested(*i.state_machine(1000), has_branches=False),
    "states-10k": lambda i: _contested(*i.state_machine(10_000), has_branches=False),
    "api-1g": lambda i: _api(i.python_lbr("1g"), i.python),
    "zstd-1g": lambda i: _python(i, i.reencoded("zstd")),
    "no-rounds-1g": lambda i: _python(i, i.reencoded("no-rounds")),
    "threads-1g": lambda i: _python(i, i.reencoded("threads")),
    "pipe-1g": lambda i: _piped(i, 10),
    "pipe-10g": lambda i: _piped(i, 100),
    "fleet-1000": lambda _: _command(
        "offline", "-b", EXAMPLE / "tally", reads=[EXAMPLE / "tally.data"] * 1000
    ),
    "timer-400m": lambda i: _command("system", reads=[i.synthetic("timer-400m")]),
    "spe-400m": lambda i: _command("system", reads=[i.synthetic("spe-400m")]),
    "build-50k": lambda i: _command("system", reads=[i.synthetic("build-50k")]),
    "build-200k": lambda i: _command("system", reads=[i.synthetic("build-200k")]),
    "system-all": lambda i: _command("system", "--all", reads=[i.python_lbr("100m")]),
    "run": lambda i: _command("run", "-b", i.python, "--", i.python, "-c", "sum(range(10**7))"),
    "inspect-1g": lambda i: _command("inspect", reads=[i.python_lbr("1g")]),
    "branches": lambda i: _python(i, i.python_lbr("100m"), options=["--branches"]),
    "llvm": lambda i: _python(i, i.python_lbr("100m"), options=["--format", "llvm"]),
    "show": lambda i: _command("show", i.python_profile()),
    "report": lambda i: _command("report", i.python_profile()),
    "check": lambda i: _check(i.python_profile(), i.python),
    "check-c++": lambda i: _check(i.hotspot_profile(), i.hotspot),
    "merge-b": lambda i: _command("merge", i.python_profile(), "-b", i.python, "-o", "matched"),
    "flags": lambda i: _flags(i.python_profile()),
    "flags-c++": lambda i: _flags(i.hotspot_profile()),
    "diff": lambda i: _command("diff", *[i.python_profile()] * 2),
    "merge-20": lambda i: _command("merge", *[i.python_profile()] * 20, "-o", "merged"),
    "dump_gcov": lambda i: _command("dump_gcov", i.python_profile()),
}


def peer_commands(
    case: Case, create_gcov: Path | None, llvm_profgen: Path | None
) -> Iterator[tuple[str, Command]]:
    """The same conversion by each of the given programs that can do it."""
    if not case.binary:
        return
    (recording,), binary = case.recordings, f"--binary={case.binary}"
    if create_gcov:
        flags = f"--profile={recording}", f"--use_lbr={case.has_branches}", "--gcov_version=2"
        yield "create_gcov", Command([create_gcov, binary, *flags, "--gcov=peer"])
    if llvm_profgen and case.has_branches:
        flags = f"--perfdata={recording}", "--output=peer"
        yield "llvm-profgen", Command([llvm_profgen, binary, *flags])
