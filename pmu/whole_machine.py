"""Sampling every process, or those of a cgroup."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pmu.errors import PmuError
from pmu.machine import Machine
from pmu.rate import Rate
from pmu.sampler import NOT_STARTED, Sampler, open_sampler
from pmu.syscalls import EVERY_PROCESS


@contextmanager
def open_machine_sampler(
    choice: str,
    rate: Rate,
    machine: Machine,
    cgroup: Path | None = None,
    *,
    event: str | None = None,
) -> Iterator[Sampler]:
    """Sample all CPUs from now on, or only while they run the cgroup with this folder.

    Idle CPUs give no samples, as they idle in kernel mode. The attr's exclude_idle would add
    nothing to that, and Arm's drivers refuse it.
    """
    everywhere = replace(machine, allowed_cpus=frozenset(machine.online_cpus))
    with ExitStack() as cleanup:
        pid = EVERY_PROCESS
        if cgroup is not None:
            pid = _open_cgroup(cgroup)
            cleanup.callback(os.close, pid)
        sampler = cleanup.enter_context(
            open_sampler(
                pid, NOT_STARTED, choice, rate, everywhere, event=event, is_cgroup=bool(cgroup)
            )
        )
        sampler.enable()
        yield sampler


def running_processes(cgroup: Path | None = None) -> list[int]:
    """Return the ids of all processes, or of those in a cgroup and below it."""
    if cgroup is None:
        import psutil

        return list(psutil.pids())
    pids: set[int] = set()
    for folder, _, _ in os.walk(cgroup):
        with suppress(OSError):  # removed meanwhile
            pids.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
    return sorted(pids)


def _open_cgroup(folder: Path) -> int:
    try:
        (folder / "cgroup.procs").stat()
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise PmuError(
            f"cannot open the cgroup {folder}: {error.strerror}",
            "give its folder, such as /sys/fs/cgroup/system.slice/NAME.service",
        ) from error
