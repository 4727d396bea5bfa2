"""The benchmark's recordings and binaries, each made once and then kept."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from elftools.elf.elffile import ELFFile

from benchmarks.quality.cache import Cache
from benchmarks.quality.commands import ROOT, BenchmarkError, run
from benchmarks.speed import synthetic
from tests.support.perfdata import ROUND, Image

PYTHON = Path("/usr/bin/python3.11d")
JDK = Path("/usr/lib/jvm/java-17-openjdk-amd64")
PMUSIM = ROOT / "tests/pmusim"
WORKLOAD = PMUSIM / "python_workload.py"

_SAMPLE = 9


class MissingInputError(BenchmarkError):
    """This machine lacks what a case needs."""


def existing(path: Path, remedy: str) -> Path:
    """Return the path, if something is there."""
    if not path.exists():
        raise MissingInputError(f"{path} is missing; {remedy}")
    return path


class Inputs:
    """Makes files on first use. Those that depend on a binary are filed under its build id."""

    def __init__(self, cache: Path) -> None:
        self._cache = Cache(cache)

    @cached_property
    def python(self) -> Path:
        return existing(PYTHON, "install python3.11-dbg")

    def python_lbr(self, size: str) -> Path:
        """Simulated LBR, of size `100m` or `1g`."""
        period, scale = {"100m": (5003, 6), "1g": (2003, 26)}[size]
        return self._of_python(
            f"lbr-{size}", lambda to: _simulate(to, period, self.python, WORKLOAD, scale)
        )

    def python_timer(self) -> Path:
        """Real timer samples."""
        return self._of_python("timer", lambda to: _record(to, self.python, WORKLOAD, 6))

    def python_processes(self) -> Path:
        """Real timer samples of 2,000 short processes, two at a time."""
        script = f"seq 2000 | xargs -P2 -n1 {self.python} -I -S -c pass"
        return self._of_python("timer-processes", lambda to: _record(to, "sh", "-c", script))

    def python_profile(self) -> Path:
        return self._profile(self.python_lbr("100m"), self.python)

    def hotspot_profile(self) -> Path:
        return self._profile(self.hotspot_lbr(), self.hotspot)

    def _profile(self, recording: Path, binary: Path) -> Path:
        convert = sys.executable, "-m", "autofdo_py", "offline", recording, "-b", binary
        return self._made("profile", _build_id(binary), lambda to: run(*convert, "-o", to))

    def reencoded(self, form: str) -> Path:
        """The 100 MB of samples ten times over, as `zstd`, `no-rounds` or `threads`."""

        def write(to: Path) -> None:
            head, body = self._python_parts()
            image = replace(head, records=head.records + 10 * body)
            if form == "threads":
                image.directory(to, files=16)
            else:
                image = image.compressed(piece=60_000) if form == "zstd" else image.without_rounds()
                to.write_bytes(image.file())

        return self._of_python(form, write)

    def piped(self, repeats: int) -> list[Path]:
        """Files that add up to a recording in pipe mode, of 100 MB for each repeat."""

        def write(to: Path) -> None:
            head, body = self._python_parts()
            to.mkdir()
            (to / "head").write_bytes(head.pipe())
            (to / "body").write_bytes(b"".join(body))

        folder = self._of_python("pipe", write)
        return [folder / "head", *[folder / "body"] * repeats]

    def synthetic(self, name: str) -> Path:
        """Records of programs that do not exist, which can be counted but not converted."""
        return self._made(name, "1", lambda to: to.write_bytes(synthetic.RECORDINGS[name]().file()))

    def state_machine(self, states: int) -> tuple[Path, Path]:
        """Real timer samples of a generated state machine, and its binary."""

        def write(to: Path) -> None:
            to.mkdir()
            (to / "machine.c").write_text(synthetic.state_machine(states))
            run("gcc", "-Og", "-g", "-fno-var-tracking", to / "machine.c", "-o", to / "machine")
            _record(to / "perf.data", to / "machine")

        folder = self._made("states", str(states), write)
        return folder / "perf.data", folder / "machine"

    @cached_property
    def hotspot(self) -> Path:
        """The JVM with its DWARF put back and decompressed, which is how the peers need it."""
        library = existing(JDK / "lib/server/libjvm.so", "install openjdk-17-dbg")
        build_id = _build_id(library)
        debug_file = Path(f"/usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug")

        def unstrip(to: Path) -> None:
            run("eu-unstrip", library, existing(debug_file, "install openjdk-17-dbg"), "-o", to)
            run("eu-elfcompress", "--type=none", to)

        return self._made(library.name, build_id, unstrip)

    def hotspot_lbr(self) -> Path:
        """Simulated LBR of its just-in-time compilers at work."""
        java = JDK / "bin/java", "-Xcomp", "-XX:+UseSerialGC", "-version"
        key = _build_id(self.hotspot)
        return self._made("lbr-hotspot", key, lambda to: _simulate(to, 2003, *java))

    def _python_parts(self) -> tuple[Image, list[bytes]]:
        """The mappings, and the samples with their rounds."""
        image = Image.read(self.python_lbr("100m"))
        head = [each for each in image.records if image.kind(each) not in (_SAMPLE, ROUND)]
        body = [each for each in image.records if image.kind(each) in (_SAMPLE, ROUND)]
        return replace(image, records=head), body

    def _of_python(self, name: str, write: Callable[[Path], object]) -> Path:
        return self._made(name, _build_id(self.python), write)

    def _made(self, name: str, key: str, write: Callable[[Path], object]) -> Path:
        def fill(folder: Path) -> None:
            print(f"making {name}", file=sys.stderr)
            write(folder / name)

        return self._cache.entry(name, key, fill) / name


def _simulate(output: Path, period: int, *command: object) -> None:
    if not shutil.which("qemu-x86_64"):
        raise MissingInputError("install qemu-user")
    pmusim = sys.executable, PMUSIM / "pmusim.py", "--period", period, "-o", output
    run(*pmusim, "--", *command, env={**os.environ, "PYTHONHASHSEED": "0"})


def _record(output: Path, *command: object) -> None:
    if not shutil.which("perf"):
        raise MissingInputError("install perf")
    options = "--no-buildid-cache", "-e", "cpu-clock:u", "-c", 100_000
    run("perf", "record", *options, "-o", output, "--", *command)


def _build_id(binary: Path) -> str:
    with binary.open("rb") as file:
        return next(ELFFile(file).get_section_by_name(".note.gnu.build-id").iter_notes())["n_desc"]
