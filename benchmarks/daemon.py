"""The daemon's cost, agreement with perf, and endurance. The tests run short forms of these.

sudo python -m benchmarks.daemon {agreement,cost,kills,writer-kills,full-disk,soak}
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import autofdo_py
from autofdo_py.daemon.config import SMALLEST_DUTY, Config
from autofdo_py.daemon.store import FILE_NAME, Span, Store, StoreWriter, Window
from autofdo_py.optimize.runs import Ratio
from autofdo_py.profile.model import SourceProfile
from autofdo_py.samples.counts import (
    AddressCounts,
    CountTable,
    Event,
    Module,
    RecordingCounts,
    SampleKind,
    Unit,
)
from benchmarks.live import address_weights
from benchmarks.overhead import metered_program
from tests.end_to_end.judges import overlap

SERVICE = Path(__file__).resolve().parents[1] / "fixtures/store/service.c"
TIMER = Event("cpu-clock", SampleKind.IP, Unit.NANOSECONDS)
PATIENCE_SECONDS = 60
LONG_WINDOW = 600
_ANNOUNCEMENT, _STORED = " s of every ", " lost, "  # parts of two lines of the log

Figures = dict[str, Any]


class Daemon:
    """A real `autofdo-py daemon`, which logs every window to a file in `scratch`."""

    def __init__(self, scratch: Path, *options: object, **popen: Any) -> None:
        self._log = scratch / "daemon.log"
        command = [sys.executable, "-m", "autofdo_py", "daemon", "-v", *map(str, options)]
        with self._log.open("w") as log:
            self.process = psutil.Popen(command, stderr=log, **popen)

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait(PATIENCE_SECONDS)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def windows(self) -> int:
        """Those that it has reported as stored."""
        return self.log.count(_STORED)

    def wait_for(self, text: str, times: int = 1) -> None:
        self._wait_until(lambda: self.log.count(text) >= times, f"logged {text!r}")

    def wait_for_windows(self, more: int = 1) -> None:
        self.wait_for(_STORED, self.windows + more)

    def reload(self) -> None:
        """This also ends the window."""
        announcements = self.log.count(_ANNOUNCEMENT)
        self.process.send_signal(signal.SIGHUP)
        self.wait_for(_ANNOUNCEMENT, announcements + 1)

    def wait_until_sampling(self) -> None:
        """Between windows nothing is sampled, for as long as the disk takes to store one.

        So a run that must be sampled waits for this, under a window of `LONG_WINDOW` seconds.
        """
        self.wait_for(_ANNOUNCEMENT)  # by then, its trial of the events is over
        maps = Path(f"/proc/{self.process.pid}/maps")
        self._wait_until(lambda: "[perf_event]" in maps.read_text(), "began a window")
        self._wait_until_asleep()  # it maps the rings first, and then enables the events

    def wait_until_resting(self) -> None:
        """Wait for the first pause since the configuration was loaded."""
        self._wait_until(lambda: _STORED in self.log.rpartition(_ANNOUNCEMENT)[2], "stored")
        self._wait_until_asleep()

    def _wait_until_asleep(self) -> None:
        self._wait_until(lambda: self.process.status() == psutil.STATUS_SLEEPING, "slept")

    def _wait_until(self, is_done: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_done():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the daemon never {what}:\n{self.log}")
            time.sleep(0.02)


def build_service(binary: Path, *flags: str, source: Path = SERVICE) -> Path:
    subprocess.run(["gcc", "-O2", "-g", "-pthread", *flags, source, "-o", binary], check=True)
    return binary


def made_up_window(ended: float, modules: int = 3, addresses: int = 50) -> Window:
    """A window with one sample at each of some random addresses."""
    generator = np.random.default_rng()
    parts = {}
    for number in range(modules):
        keys = generator.integers(1 << 40, size=(addresses, 1))
        table = CountTable(keys, {"samples": np.ones(addresses)})
        module = Module(f"/srv/app{number}", bytes([number + 1]) * 20)
        parts[module, TIMER] = AddressCounts(addresses, addresses=table)
    return Window(ended - 1, ended, RecordingCounts(parts, Counter({TIMER: modules * addresses})))


def whole_windows(folder: Path) -> int:
    """Count the windows of a store of all binaries, each of which must hold all its samples."""
    with Store(folder) as store:
        windows = [window.counts for window in store.windows(Span())]
    for counts in windows:
        held = sum(int(each.addresses["samples"].sum()) for each in counts.modules.values())
        if held + counts.unmapped + counts.anonymous != counts.samples.total():
            raise RuntimeError(f"a window holds {held} of its {counts.samples.total()} samples")
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        problems = db.execute("PRAGMA integrity_check").fetchall()
        problems += db.execute("PRAGMA foreign_key_check").fetchall()
    if problems != [("ok",)]:
        raise RuntimeError(f"the store is damaged: {problems}")
    return len(windows)


def _is_mid_transaction(store: Path) -> bool:
    return (store / f"{FILE_NAME}-journal").exists()


def kills(scratch: Path, times: int = 100) -> Figures:
    """SIGKILL the real daemon at random moments. No window that it has reported may be missing."""
    store, held, interrupted = scratch / "store", 0, 0
    for _ in range(times):
        options = "--store", store, "--window", 0.05, "--duty", 1, "--pmu", "timer"
        with Daemon(scratch, *options) as daemon:
            daemon.wait_for("sampling ")
            time.sleep(random.uniform(0, 0.3))
            daemon.process.kill()
        interrupted += _is_mid_transaction(store)
        before, held = held, whole_windows(store)
        if held < before + daemon.windows:
            raise RuntimeError(f"{before + daemon.windows - held} reported windows are missing")
    return {"kills": times, "inside a transaction": interrupted, "whole windows": held}


def writer_kills(scratch: Path, times: int = 100) -> Figures:
    """The same for a process that only stores and expires, so that most kills interrupt that."""
    store, interrupted = scratch / "store", 0
    window = made_up_window(time.time(), modules=4, addresses=500)
    with StoreWriter(store) as writer:
        writer.add(window)
    for _ in range(times):
        if not (pid := os.fork()):
            try:
                writer = StoreWriter(store)
                while True:
                    writer.add(window)
                    writer.shrink(100_000)
            finally:
                os._exit(1)
        time.sleep(random.uniform(0, 0.04))
        os.kill(pid, signal.SIGKILL)
        if os.waitpid(pid, 0)[1] != signal.SIGKILL:
            raise RuntimeError("the writer failed by itself")
        interrupted += _is_mid_transaction(store)
        held = whole_windows(store)
    return {"kills": times, "inside a transaction": interrupted, "whole windows": held}


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)


def full_disk(scratch: Path, times: int = 10) -> Figures:
    """Fill the disk under the daemon, but for a random few pages, and free it again."""
    with small_disk(scratch / "disk") as disk:
        store, filler = disk / "store", disk / "filler"
        options = "--store", store, "--window", 0.05, "--duty", 0.5, "--pmu", "timer"
        with Daemon(scratch, *options) as daemon:
            daemon.wait_for_windows()
            for _ in range(times):
                failures, recoveries = map(daemon.log.count, ("disk is full", "recording works"))
                with suppress(OSError):
                    filler.write_bytes(bytes(1 << 20))
                os.truncate(filler, filler.stat().st_size - 4096 * random.randrange(8))
                daemon.wait_for("disk is full", failures + 1)
                whole_windows(store)
                filler.unlink()
                daemon.wait_for("recording works", recoveries + 1)
        return {"fills": times, "whole windows": whole_windows(store), "reported": daemon.windows}


def soak(
    scratch: Path,
    seconds: float = 600,
    per_second: int = 10,
    window: float = 0.5,
    binaries: str = "*",
) -> Figures:
    """Short windows, a store at its limit, and short-lived processes that each run a new file."""
    originals = [
        build_service(scratch / f"service-{kind}", f"-Wl,--build-id={kind}")
        for kind in ("sha1", "none")
    ]
    config = scratch / "config.toml"
    config.write_text("duty = 1")
    options = "--store", scratch / "store", "-b", binaries, "--window", window, "--max-size", "1M"
    readings, each_fifth = [], int(seconds * per_second / 5)
    with Daemon(scratch, *options, "--frequency", 1000, "--config", config) as daemon:
        # The first probes load the disassembler's tables, which are some 6 MiB and no leak.
        with subprocess.Popen([originals[0], "100000"], start_new_session=True) as warm_up:
            try:
                daemon.wait_for_windows(10)
            finally:
                os.killpg(warm_up.pid, signal.SIGKILL)
        for fifth in range(5):
            start = time.monotonic()
            for step, number in enumerate(range(fifth * each_fifth, (fifth + 1) * each_fifth)):
                copy = shutil.copy(originals[number % 2], scratch / f"job{number}")
                subprocess.run([copy], check=True)
                (scratch / f"job{number - 20}").unlink(missing_ok=True)
                time.sleep(max(start + step / per_second - time.monotonic(), 0))
            readings.append(_read_at_rest(daemon, config))
        cpu_seconds = sum(daemon.process.cpu_times()[:2])
    return {
        "processes": 2 * 5 * each_fifth,  # each forks once
        "windows": daemon.windows,
        "failures": daemon.log.count(" failed, "),
        "lost": sum(map(int, re.findall(r"\((\d+) lost", daemon.log))),
        "MiB by fifth": [round(memory / 2**20, 1) for memory, _ in readings],
        "descriptors by fifth": [descriptors for _, descriptors in readings],
        "store bytes": (scratch / "store" / FILE_NAME).stat().st_size,
        "CPU seconds": round(cpu_seconds, 1),
    }


def _read_at_rest(daemon: Daemon, config: Path) -> tuple[int, int]:
    """Memory and descriptors. Within a window, both depend on what else the machine is running."""
    config.write_text(f"duty = {SMALLEST_DUTY}")
    daemon.reload()
    daemon.wait_until_resting()
    reading = daemon.process.memory_info().rss, daemon.process.num_fds()
    config.write_text("duty = 1")
    daemon.reload()
    return reading


def cost(scratch: Path, windows: int = 20, pause: float = 3) -> Figures:
    """At the defaults, the work that a program loses while it keeps all CPUs busy.

    Its rate from the start of a window until that is stored is compared with the pauses around it.
    A reload cuts each pause short, and the loss is then spread over a whole cycle.
    """
    config, losses = Config(scratch / "store"), []
    program = metered_program("threads", str(len(os.sched_getaffinity(0))))
    with program as (_, meter), Daemon(scratch, "--store", config.store) as daemon:
        daemon.wait_for_windows()
        before, own_before = meter.alone(pause), sum(daemon.process.cpu_times()[:2])
        for _ in range(windows):
            start, stored = time.monotonic(), daemon.windows
            daemon.process.send_signal(signal.SIGHUP)
            time.sleep(config.window)  # polling would cost as much as what is measured
            daemon.wait_for(_STORED, stored + 1)
            cycles = (time.monotonic() - start) * config.duty / config.window
            during, after = meter.log_rate(), meter.alone(pause)
            losses.append(((before + after) / 2 - during) * cycles)
            before = after
        own = (sum(daemon.process.cpu_times()[:2]) - own_before) / windows
    with Store(config.store) as store:
        counts = [each for one in store.windows(Span()) for each in one.counts.modules.values()]
    loss = Ratio(tuple(losses))
    return {
        "source": daemon.log.partition("\n")[0].rpartition(": ")[2],
        "processes": len(psutil.pids()),
        "% of a busy machine": round(100 * loss.change, 2),
        "its 95% interval": [round(100 * bound, 2) for bound in loss.interval or ()],
        "own CPU seconds a window": round(own, 3),
        "hits a window": sum(each.hits for each in counts) // (windows + 1),
        "store bytes a window": (config.store / FILE_NAME).stat().st_size // (windows + 1),
    }


def agreement(scratch: Path, milliseconds: int = 4000, window: float = 1) -> Figures:
    """Sample one run with both the daemon and `perf record`, and compare the two profiles."""
    binary, store = build_service(scratch / "service"), scratch / "store"
    options = "--store", store, "-b", binary, "--duty", 1, "--pmu", "timer", "--period", 400_000
    with Daemon(scratch, *options, "--window", window) as daemon:
        daemon.wait_until_sampling()
        record = ["perf", "record", "-q", "-N", "-e", "cpu-clock:u", "-c", "370001"]
        subprocess.run([*record, "-o", scratch / "data", binary, str(milliseconds)], check=True)
    ours = autofdo_py.export_profiles(autofdo_py.Catalogue([store]), [binary]).conversion
    theirs = autofdo_py.Converter([binary]).convert(autofdo_py.read_recordings([scratch / "data"]))
    a, b = (_line_counts(each.binaries[0].profile) for each in (ours, theirs))
    weights = [address_weights(each.counts, binary) for each in (ours, theirs)]
    return {
        "samples": [each.binaries[0].samples for each in (ours, theirs)],
        "overlap of addresses": round(overlap(*weights), 4),
        "ratio of weights": round(weights[0].total() / weights[1].total(), 4),
        "overlap": round(overlap(a, b), 4),
        "ratio of totals": round(a.total() / b.total(), 4),
        "lost": ours.counts.lost,
    }


def _line_counts(profile: SourceProfile) -> Counter[object]:
    counts = Counter[object]()
    pending: list[tuple[object, Any]] = list(profile.functions.items())
    while pending:
        context, instance = pending.pop()
        counts.update({(context, at): n for at, n in instance.counts.items()})
        pending += [((context, call), callee) for call, callee in instance.inlined.items()]
    return counts


def main() -> None:
    trials: dict[str, Callable[[Path], Figures]] = {
        trial.__name__.replace("_", "-"): trial
        for trial in (agreement, cost, kills, writer_kills, full_disk, soak)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=trials)
    for name in parser.parse_args().trials:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, json.dumps(trials[name](Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
