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


def source_files(program: Program, tree: Path) -> list[Path]:
    """The driver, and the other units that no makefile compiles."""
    patterns = (f"driver{Path(program.driver).suffix}", *program.sources)
    sources = [file for pattern in patterns for file in sorted(tree.glob(pattern))]
    return [file for file in sources if not any(map(file.match, program.exclude))]


def compiler_command(program: Program, compiler: Compiler, tree: Path) -> list[str]:
    """The compiler, and the flags that all builds have."""
    standard = "-std=gnu++17" if program.is_cxx else "-std=gnu17"
    command = [compiler.gxx if program.is_cxx else compiler.gcc, "-O2", standard, "-DNDEBUG"]
    return [*command, *program.flags, *(f"-I{tree / folder}" for folder in program.include)]


def build(
    cache: Cache, program: Program, compiler: Compiler, flags: Sequence[str], profile: Path | None
) -> Build:
    """Compile once and link in every layout. `profile` is an AutoFDO file or a .gcda folder."""
    tree = unpack(cache, program)
    sources = source_files(program, tree)
    command = [*compiler_command(program, compiler, tree), *flags]

    def fill(folder: Path) -> None:
        with_profile = command + _install_profile(profile, folder)
        try:
            _compile_and_link(cache, Build(program, compiler, folder), tree, with_profile)
        except CommandError as error:
            if "internal compiler error" not in str(error):
                raise
            # A crash is a result too, and as slow to get again as a build.
            (folder / CRASH_REPORT).write_text(str(error))

    recipe = [*map(str, sources), *filter(None, [program.autotools])]
    key = fingerprint(compiler.version, command, recipe, profile)
    folder = cache.entry(f"{program.name}/gcc{compiler.release}/build", key, fill)
    if (folder / CRASH_REPORT).exists():
        raise CompilerCrashError(f"GCC crashed on {program.name}; see {folder / CRASH_REPORT}")
    return Build(program, compiler, folder)


def _install_profile(profile: Path | None, folder: Path) -> list[str]:
    """Copy a profile into the build's folder and return the flags that use it."""
    if profile is None:
        return []
    if profile.is_dir():
        for counts in profile.rglob("*.gcda"):
            copy = folder / counts.relative_to(profile)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(counts, copy)
        return ["-fprofile-use", "-Werror=missing-profile"]
    shutil.copy(profile, folder / "profile.afdo")
    return ["-fauto-profile=profile.afdo"]


def _compile_and_link(cache: Cache, result: Build, tree: Path, command: Sequence[str]) -> None:
    program, compiler, folder = result.program, result.compiler, result.folder
    if autotools := program.autotools:
        name = f"{program.name}/gcc{compiler.release}/configured"
        configured = autotools.configure(cache, name, tree, compiler)
    start = children_cpu_seconds()
    libraries = autotools.make(configured, folder, command[1:]) if autotools else []
    objects = []
    for source in source_files(program, tree):
        objects.append(f"{source.stem}.o")
        run(*command, "-c", source, "-o", objects[-1], cwd=folder)

    def link(output: Path, *inputs: str) -> None:
        run(*command, "-Wl,--build-id", "-o", output, *inputs, *libraries, *LIBRARIES, cwd=folder)

    link(result.binary, *objects)
    (folder / BUILD_TIME).write_text(str(children_cpu_seconds() - start))
    link(result.static_binary, "-static", *objects)
    for layout, binary in enumerate(result.layouts[1:], start=1):
        padding = f"padding-{layout}.s"
        (folder / padding).write_text(_padding(layout))
        link(binary, padding, *random.Random(layout).sample(objects, len(objects)))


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
