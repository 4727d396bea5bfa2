"""The daemon's loop: sample a window, store it, expire old ones, rest.

A service manager talks to it by signals and sd_notify.
"""

import gc
import logging
import os
import random
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from autofdo_py.daemon.config import Config
from autofdo_py.daemon.metrics import Statistics, serve_metrics
from autofdo_py.daemon.store import Deleted, Retention, StoreError, StoreWriter
from autofdo_py.daemon.windows import WindowSampler, open_sampler
from autofdo_py.samples.live import translating_errors
from autofdo_py.support.errors import OUT_OF_MEMORY, AutofdoError, is_out_of_memory
from autofdo_py.support.quantities import format_time
from pmu import PmuError

_SECONDS_AFTER_FAILURE = 1

log = logging.getLogger("autofdo_py.daemon")


def run_daemon(load: Callable[[], Config]) -> None:
    """Profile until SIGTERM or SIGINT; call it from the main thread.

    `load` gives the configuration, at the start and on each SIGHUP. Only a failure to start, or
    to make a lost store again, is raised. Others go to the logger `autofdo_py.daemon`.
    """
    with signal_requests() as requests, ExitStack() as cleanup:
        _Daemon(load, requests, cleanup).run()


class Requests:
    """What signals have asked for. `fd` is readable from when one arrives until `wait` returns."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.stop = False
        self.reload = False

    def wait(self, seconds: float) -> None:
        """Sleep for this long, or until a signal arrives, and note what has been asked."""
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        if poller.poll(max(seconds, 0) * 1000):
            received = set(os.read(self.fd, 4096))
            self.reload |= signal.SIGHUP in received
            self.stop |= bool(received & {signal.SIGTERM, signal.SIGINT})


@contextmanager
def signal_requests() -> Iterator[Requests]:
    """Take over SIGHUP, SIGINT and SIGTERM, which only the main thread can do."""
    with ExitStack() as undo:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        undo.callback(os.close, reading)
        undo.callback(os.close, writing)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield Requests(reading)


def notify(state: str) -> None:
    """Tell systemd of a change, if it has asked to be told: see sd_notify(3)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        if address.startswith("@"):
            address = "\0" + address[1:]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(state.encode(), socket.MSG_DONTWAIT, address)


class _StoreLostError(StoreError):
    """Waiting will not bring the store back, but a service manager may make it on a restart."""


class _Daemon:
    def __init__(self, load: Callable[[], Config], requests: Requests, cleanup: ExitStack) -> None:
        self._load = load
        self._requests = requests
        self._statistics = Statistics()
        self._sampler = WindowSampler()
        self._failures: dict[str, str] = {}
        self._config = load()
        source = _probe(self._config)
        self._metrics = cleanup.enter_context(ExitStack())
        self._serve(self._config.metrics)
        self._use(StoreWriter(self._config.store))
        cleanup.callback(lambda: self._store.close())
        self._announce(source)

    def run(self) -> None:
        while not self._requests.stop:
            if self._requests.reload:
                self._requests.reload = False
                self._reload()
            with self._surviving("recording"):
                self._record_window()
            with self._surviving("expiry"):
                self._expire()
            gc.collect(1)  # few objects hold large arrays, so their number would trigger it late
            self._requests.wait(self._rest())
        notify("STOPPING=1")
        totals = self._statistics
        log.info(
            f"stopped; stored {totals.stored_samples_total:,} samples in {totals.windows_total:,} "
            f"windows ({totals.failed_windows_total:,} failed)"
        )

    def _record_window(self) -> None:
        totals = self._statistics
        try:
            window, unidentified = self._sampler.sample(self._config, self._requests.fd)
            self._replace_lost_store()
            self._retention.note_stored(self._store.add(window), window.ended)
        except Exception:
            totals.failed_windows_total += 1
            raise
        counts = window.counts
        stored = sum(each.samples for each in counts.modules.values())
        totals.windows_total += 1
        totals.samples_total += counts.samples.total()
        totals.stored_samples_total += stored
        totals.lost_records_total += counts.lost
        totals.unidentified_samples_total += unidentified
        totals.last_window_timestamp_seconds = window.ended
        log.debug(
            f"stored {stored:,} of {counts.samples.total():,} samples ({counts.lost:,} lost, "
            f"{counts.unmapped:,} unmapped, of which {unidentified:,} in unidentified files)"
        )

    def _use(self, store: StoreWriter) -> None:
        self._store, self._retention = store, Retention(store)

    def _replace_lost_store(self) -> None:
        if not self._store.is_lost():
            return
        lost = f"the store {self._config.store} was deleted, moved or overwritten"
        self._store.close()  # it may still hold the lock on the folder
        try:
            self._use(StoreWriter(self._config.store))
        except StoreError as error:
            raise _StoreLostError(f"{lost}, and cannot be made again: {error}") from error
        log.warning(f"{lost}; opened it anew")

    def _expire(self) -> None:
        self._replace_lost_store()  # nothing is deleted from a store that was moved to keep it
        _log_deleted(self._retention.expire(self._config.max_age), "max_age")
        _log_deleted(self._store.shrink(self._config.max_size), "max_size")
        self._statistics.store_bytes = self._store.size()

    def _rest(self) -> float:
        """The length varies, or windows could keep step with a job that runs by the clock."""
        seconds = self._config.window * (1 / self._config.duty - 1) * random.uniform(0.5, 1.5)
        return max(seconds, _SECONDS_AFTER_FAILURE if "recording" in self._failures else 0)

    @contextmanager
    def _surviving(self, task: str) -> Iterator[None]:
        """Log a failure once for as long as it repeats, and carry on."""
        try:
            yield
        except _StoreLostError:
            raise
        except Exception as error:
            cause = OUT_OF_MEMORY if is_out_of_memory(error) else str(error)
            if self._failures.get(task) != cause:
                log.error(
                    f"{task} failed, and will be retried: {cause}", exc_info=_is_a_fault(error)
                )
            self._failures[task] = cause
        else:
            if self._failures.pop(task, None) is not None:
                log.info(f"{task} works again")

    def _reload(self) -> None:
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = self._load()
            source = _probe(config)
            self._switch_to(config)
        except Exception as error:
            self._statistics.failed_reloads_total += 1
            log.error(f"kept the old configuration: {error}", exc_info=_is_a_fault(error))
            notify("READY=1")
        else:
            log.info("reloaded the configuration")
            self._announce(source)

    def _switch_to(self, config: Config) -> None:
        """Change the store and the metrics server, or neither."""
        with ExitStack() as undo:
            if config.metrics != self._config.metrics:
                undo.callback(self._serve, self._config.metrics)
                self._serve(config.metrics)
            if os.path.realpath(config.store) != os.path.realpath(self._config.store):
                old = self._store
                self._use(StoreWriter(config.store))
                old.close()
            undo.pop_all()
        self._config = config

    def _serve(self, address: tuple[str, int] | None) -> None:
        self._metrics.close()
        if address:
            self._metrics.enter_context(serve_metrics(self._statistics, *address))

    def _announce(self, source: str) -> None:
        config = self._config
        what = ", ".join(config.binaries) or "every binary"
        where = f"in the cgroup {config.cgroup}" if config.cgroup else "on the whole machine"
        log.info(
            f"sampling {what} {where} into {config.store}, for {config.window:g} s of every "
            f"{config.window / config.duty:g} s: {source}"
        )
        if config.metrics:
            log.info("serving metrics at {}:{}".format(*config.metrics))
        notify("READY=1")


def _log_deleted(deleted: Deleted | None, limit: str) -> None:
    if deleted:
        count, first, last = deleted.windows, format_time(deleted.first), format_time(deleted.last)
        what = f"{count:,} windows of {first} to {last}" if count > 1 else f"the window of {last}"
        log.info(f"deleted {what}, for {limit}")


def _is_a_fault(error: Exception) -> bool:
    """Whether it is this program's own, so that a traceback would help."""
    return not (isinstance(error, AutofdoError | PmuError | OSError) or is_out_of_memory(error))


def _probe(config: Config) -> str:
    """Return what would be sampled, or raise the reason why nothing can be."""
    with translating_errors(), open_sampler(config) as sampler:
        return sampler.source.description
