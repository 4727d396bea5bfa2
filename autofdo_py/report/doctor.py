"""What stands between this machine, its compiler or a binary and a good profile."""

import os
import resource
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import pmu
from autofdo_py.backends.afdo.releases import DIALECTS, nearest_release
from autofdo_py.backends.build_flags import FlagsError, gcc_release
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.program import Program, open_program
from autofdo_py.profile.producer import Producer, main_producers, optimisation_level
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

_RELEASES = f"GCC {min(DIALECTS)} to {max(DIALECTS)}"


class Finding(NamedTuple):
    """One fact. Only a `problem` rules a profile out; `no` is a lack that need not matter."""

    verdict: Literal["ok", "no", "warning", "problem"]
    fact: str
    remedy: str = ""


def diagnose(
    binaries: Sequence[StrPath] = (), debug_dirs: Sequence[StrPath] = ()
) -> dict[str, list[Finding]]:
    """Return findings by heading. Events are really opened, but only on this process."""
    machine = pmu.Machine()
    release, compiler = _compiler()
    return {
        "Sampling": [*check_sources(machine), check_probes(machine)],
        "Permissions": list(_permissions(machine)),
        "Compiler": [compiler],
        **{f"Binary {path}": _binary(path, debug_dirs, release) for path in binaries},
    }


def check_sources(machine: pmu.Machine) -> list[Finding]:
    """Try each source on our own process."""
    findings, works = [], False
    for name in pmu.SOURCES:
        try:
            with pmu.open_sampler(
                0, pmu.NOT_STARTED, name, pmu.Rate(probes=True), machine
            ) as sampler:
                default = "" if works else " (the default)"
                findings.append(Finding("ok", f"{name}: {sampler.source.description}{default}"))
                works = True
        except pmu.PmuError as error:
            is_last_hope = not works and len(findings) == len(pmu.SOURCES) - 1
            remedy = "" if error.remedy == pmu.USE_AUTO else error.remedy
            findings.append(
                Finding("problem" if is_last_hope else "no", f"{name}: {error.cause}", remedy)
            )
    return findings


def check_probes(machine: pmu.Machine) -> Finding:
    """Try a hardware breakpoint on our own process."""
    remedy = "without them, profiles have no values, and a timer's know short branches less well"
    try:
        cost_ns = pmu.hit_cost_ns(machine)
    except OSError as error:
        return Finding("no", f"probes: {pmu.explain_no_breakpoints(error.errno or 0)}", remedy)
    except pmu.PmuError as error:
        return Finding("no", f"probes: {error.cause}", remedy)
    if cost_ns is None:
        return Finding("no", f"probes: {pmu.NEVER_HIT}", remedy)
    return Finding("ok", f"probes: hardware breakpoints, {cost_ns / 1000:.1f} microseconds a hit")


def _permissions(machine: pmu.Machine) -> Iterator[Finding]:
    level = machine.setting("paranoid")
    who = f"as user {os.geteuid()}, with kernel.perf_event_paranoid at {level}"
    for what, pid in (("your own processes (run, attach)", 0), ("the whole machine (daemon)", -1)):
        try:
            with pmu.open_sampler(pid, pmu.NOT_STARTED, "timer", pmu.Rate(), machine):
                yield Finding("ok", f"you may sample {what}, {who}")
        except pmu.PmuError as error:
            yield Finding("no", f"you may not sample {what}: {error.cause}", error.remedy)
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    threads = descriptors // len(machine.online_cpus)
    fact = f"the limit on open files lets attach follow about {threads:,} threads"
    yield Finding("ok", fact) if threads >= 500 else Finding("warning", fact, "raise `ulimit -Hn`")


def _compiler() -> tuple[int | None, Finding]:
    """The GCC on PATH. Some systems give that name to Clang, which its macros show."""
    install = f"install one of {_RELEASES} where the program is built"
    if not (path := shutil.which("gcc")):
        return None, Finding("warning", "there is no gcc on PATH", install)
    try:
        release = gcc_release(shlex.quote(path))
    except FlagsError as error:
        return None, Finding("warning", str(error), install)
    if release not in DIALECTS:
        return release, Finding("warning", f"{path} is GCC {release}, which is untested", install)
    return release, Finding("ok", f"{path} is GCC {release}")


def _binary(path: StrPath, debug_dirs: Sequence[StrPath], gcc: int | None) -> list[Finding]:
    findings = []
    try:
        program = open_program(path, debug_dirs)
        Disassembler(program, 1)
        findings.append(_build_id(program))
        producers = main_producers(program)
    except AutofdoError as error:
        cause, _, remedy = str(error).partition("; ")
        return [*findings, Finding("problem", cause, remedy)]
    if not producers:
        return [
            *findings,
            Finding("problem", "no function has debug information", "compile with -g"),
        ]
    findings.append(Finding("ok", "it has debug information"))
    return [*findings, _built_by(producers, gcc), *_optimization(producers)]


def _build_id(program: Program) -> Finding:
    if build_id := program.code.build_id:
        return Finding("ok", f"its build id is {build_id.hex()}")
    fact = "it has no build id, so samples are matched to it by its file and its instructions"
    return Finding("warning", fact, "link with -Wl,--build-id")


def _built_by(producers: Counter[str], gcc: int | None) -> Finding:
    ((commonest, _),) = producers.most_common(1)
    release = Producer.of(commonest).gcc
    if release is None:
        fact = f"it was built by {commonest.partition(' -')[0] or 'an unnamed compiler'}"
        return Finding("warning", fact, "build it with the GCC that will read the profile")
    fact = f"it was built by GCC {release}"
    if release not in DIALECTS:
        fact += f", and its profile will be written for GCC {nearest_release(release)}"
        return Finding("warning", fact, f"build it with one of {_RELEASES}")
    if gcc not in (release, None):
        remedy = f"rebuild with GCC {release}, or pass --gcc with the release that will rebuild it"
        return Finding("warning", f"{fact}, but gcc is GCC {gcc}", remedy)
    return Finding("ok", fact)


def _optimization(producers: Counter[str]) -> Iterator[Finding]:
    levels: Counter[str] = Counter()
    for producer, functions in producers.items():
        if level := optimisation_level(producer):
            levels[level] += functions
    for level, _ in levels.most_common(1):
        if level in ("-O0", "-Og"):
            remedy = "profile a build with the flags of the final one, such as -O2 -g"
            yield Finding("warning", f"most of it was compiled with {level}", remedy)
        else:
            yield Finding("ok", f"most of it was compiled with {level}")
