"""What sysfs and procfs say about the CPUs, their PMUs and the limits on sampling."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pmu.errors import UnsupportedError


def _read(path: Path) -> str:
    """Return a setting's text; the kernel leaves out the files that do not apply."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _parse_ranges(text: str) -> tuple[int, ...]:
    """Expand a list such as `0-3,8`."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return tuple(number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1))


@dataclass(frozen=True)
class Pmu:
    """One directory of /sys/bus/event_source/devices."""

    path: Path
    cpus: tuple[int, ...]
    """The online CPUs that it serves."""

    @property
    def name(self) -> str:
        """Such as `cpu_core` or `arm_spe_0`."""
        return self.path.name

    @property
    def type(self) -> int:
        """The attr's `type` for this PMU's own events."""
        return int(self.read("type"))

    @property
    def branch_depth(self) -> int:
        """Entries in a full branch stack; 0 if it records none."""
        return int(self.read("caps/branches") or 0)

    def read(self, name: str) -> str:
        """Return the text of one of its files, empty if there is no such file."""
        return _read(self.path / name)

    def encode(self, /, **terms: int) -> dict[str, int]:
        """Return the config words that set these terms, by the bits that `format/` gives."""
        words = {"config": 0, "config1": 0, "config2": 0}
        for term, value in terms.items():
            word, _, bits = self.read(f"format/{term}").partition(":")
            if word not in words:
                raise UnsupportedError(
                    f"{self.name} has no {term} setting", f"see {self.path}/format for those it has"
                )
            positions = _parse_ranges(bits)
            if value >> len(positions):
                raise UnsupportedError(
                    f"{term}={value:#x} is too large for {self.name}",
                    f"give at most {len(positions)} bits",
                )
            for index, bit in enumerate(positions):
                words[word] |= (value >> index & 1) << bit
        return words


@dataclass(frozen=True)
class Machine:
    """This machine, or a model of another under `root`."""

    root: Path = Path("/")
    architecture: str = field(default_factory=lambda: os.uname().machine)
    allowed_cpus: frozenset[int] = field(default_factory=lambda: frozenset(os.sched_getaffinity(0)))
    """Where the sampled program is expected to run."""

    @property
    def online_cpus(self) -> tuple[int, ...]:
        """All of these get events, since a program can widen its affinity."""
        online = _parse_ranges(_read(self.root / "sys/devices/system/cpu/online"))
        return online or tuple(sorted(self.allowed_cpus))

    def setting(self, name: str) -> int | None:
        """Return the sysctl kernel.perf_event_NAME."""
        text = _read(self.root / f"proc/sys/kernel/perf_event_{name}")
        return int(text) if text else None

    def pmus(self, pattern: str) -> list[Pmu]:
        """Return the PMUs whose names match, leaving out those whose CPUs are all offline."""
        online = self.online_cpus
        found = []
        for path in sorted((self.root / "sys/bus/event_source/devices").glob(pattern)):
            masks = [mask for mask in (path / "cpus", path / "cpumask") if mask.exists()]
            served = set(_parse_ranges(_read(masks[0])) if masks else online)
            found.append(Pmu(path, tuple(cpu for cpu in online if cpu in served)))
        return [pmu for pmu in found if pmu.cpus]

    def core_pmus(self) -> list[Pmu]:
        """Return the PMU of each kind of core."""
        return [pmu for pmu in self.pmus("*") if pmu.name == "cpu" or pmu.read("cpus")]
