"""Unpacking, compiling and linking a program of the suite."""

import random
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .cache import Cache, fingerprint
from .commands import BenchmarkError, CommandError, children_cpu_seconds, run
from .compiler import Compiler
from .programs import DRIVERS, Program

LAYOUTS = 3
TEXT_SECTIONS = (".text.unlikely", ".text.startup", ".text.hot", ".text")
LIBRARIES = ("-lm", "-pthread")
CRASH_REPORT = "crash.txt"
BUILD_TIME = "cpu-seconds.txt"


class CompilerCrashError(BenchmarkError):
    """GCC died with an internal error."""


@dataclass(frozen=True)
class Build:
    """One compilation of a program. Its folder also holds the objects and any dump files."""

    program: Program
    compiler: Compiler
    folder: Path

    @property
    def layouts(self) -> list[Path]:
        """The same objects, linked at different addresses."""
        return [self.folder / f"{self.program.name}-{layout}" for layout in range(LAYOUTS)]

    @property
    def binary(self) -> Path:
        """The plain layout, which is the one that gets profiled."""
        return self.layouts[0]

    @property
    def static_binary(self) -> Path:
        """The objects linked with the C and C++ libraries, so that counts include those."""
        return self.folder / f"{self.program.name}-static"

    @property
    def cpu_seconds(self) -> float | None:
        """The time of compiling and one link, with every process that they started, if recorded."""
        record = self.folder / BUILD_TIME
        return float(record.read_text()) if record.exists() else None


def unpack(cache: Cache, program: Program) -> Path:
    """Return the program's configured source tree, with our driver at its top."""
    driver, header = DRIVERS / program.driver, DRIVERS / "driver.h"

    def fill(tree: Path) -> None:
        program.archive.extract(cache, tree)
        for name, text in program.configured.items():
            (tree / name).write_text(text)
        shutil.copy(driver, tree / f"driver{driver.suffix}")
        shutil.copy(header, tree)

    key = fingerprint(program.archive.sha256, program.configured, driver, header)
    return cache.entry(f"{program.name}/source", key, fill)


def build(
    cache: Cache, program: Program, compiler: Compiler, flags: Sequence[str], profile: Path | None
) -> Build:
    """Compile once and link in every layout. `profile` is an AutoFDO file or a .gcda folder."""
    tree = unpack(cache, program)
    patterns = (f"driver{Path(program.driver).suffix}", *program.sources)
    sources = [file for pattern in patterns for file in sorted(tree.glob(pattern))]
    sources = [file for file in sources if not any(map(file.match, program.exclude))]
    standard = "-std=gnu++17" if program.is_cxx else "-std=gnu17"
    command = [compiler.gxx if program.is_cxx else compiler.gcc, "-O2", standard, "-DNDEBUG"]
    command += [*program.flags, *(f"-I{tree / folder}" for folder in program.include), *flags]

    def fill(folder: Path) -> None:
        with_profile = command + _install_profile(profile, folder)
        try:
            result, start = Build(program, compiler, folder), children_cpu_seconds()
            for source in sources:
                run(*with_profile, "-c", source, "-o", f"{source.stem}.o", cwd=folder)
            objects = [f"{source.stem}.o" for source in sources]
            _link(result.binary, with_profile, objects)
            (folder / BUILD_TIME).write_text(str(children_cpu_seconds() - start))
            _link_again(result, with_profile, objects)
        except CommandError as error:
            if "internal compiler error" not in str(error):
                raise
            # A crash is a result too, and as slow to get again as a build.
            (folder / CRASH_REPORT).write_text(str(error))

    key = fingerprint(compiler.version, command, [str(source) for source in sources], profile)
    folder = cache.entry(f"{program.name}/gcc{compiler.release}/build", key, fill)
    if (folder / CRASH_REPORT).exists():
        raise CompilerCrashError(f"GCC crashed on {program.name}; see {folder / CRASH_REPORT}")
    return Build(program, compiler, folder)


def _install_profile(profile: Path | None, folder: Path) -> list[str]:
    """Copy a profile into the build's folder and return the flags that use it."""
    if profile is None:
        return []
    if profile.is_dir():
        for counts in profile.glob("*.gcda"):
            shutil.copy(counts, folder)
        return ["-fprofile-use", "-Werror=missing-profile"]
    shutil.copy(profile, folder / "profile.afdo")
    return ["-fauto-profile=profile.afdo"]


def _link(output: Path, command: Sequence[str], inputs: Sequence[str]) -> None:
    run(*command, "-Wl,--build-id", "-o", output, *inputs, *LIBRARIES, cwd=output.parent)


def _link_again(result: Build, command: Sequence[str], objects: Sequence[str]) -> None:
    """Link statically, and in the other layouts."""
    _link(result.static_binary, command, ["-static", *objects])
    for layout, binary in enumerate(result.layouts[1:], start=1):
        padding = f"padding-{layout}.s"
        (result.folder / padding).write_text(_padding(layout))
        _link(binary, command, [padding, *random.Random(layout).sample(objects, len(objects))])


def _padding(layout: int) -> str:
    """Assembly that shifts each kind of code, since order alone hardly moves a one-file program.

    The linker still groups the sections by name, so hot code stays together.
    """
    chance = random.Random(layout)
    lines = [
        f'.section {section},"ax",@progbits\n.skip {16 * chance.randrange(1, 256)}, 0xcc\n'
        for section in TEXT_SECTIONS
    ]
    return "".join(lines) + '.section .note.GNU-stack,"",@progbits\n'
