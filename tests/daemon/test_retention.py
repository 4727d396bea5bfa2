"""The daemon's loop and a real store, with a fake clock and made-up windows."""

import logging
import shutil
import time

import pytest

from autofdo_py import run_daemon
from autofdo_py.daemon import service
from autofdo_py.daemon.config import Config
from autofdo_py.daemon.service import Requests
from autofdo_py.daemon.store import FILE_NAME, Span, Store, StoreError, StoreWriter
from benchmarks.daemon import made_up_window

MINUTE, HOUR, DAY = 60, 3600, 86400
YEAR = 365 * DAY
START = 1_800_000_000


class Machine:
    """Takes a window every ten minutes. Its clock is off by `error`."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.elapsed, self.error = folder, 0, 0
        self.script = iter(())
        monkeypatch.setattr(time, "time", lambda: START + self.elapsed + self.error)
        monkeypatch.setattr(time, "clock_gettime", lambda _: self.elapsed)
        monkeypatch.setattr(service, "_probe", lambda _: "nothing")
        monkeypatch.setattr(service.WindowSampler, "sample", lambda *_: self.sample())
        monkeypatch.setattr(Requests, "wait", lambda requests, _: self.rest(requests))

    def sample(self):
        return made_up_window(time.time(), modules=1), 0

    def rest(self, requests):
        self.elapsed += 10 * MINUTE
        step = next(self.script, None)
        requests.stop = step is None
        if callable(step):
            step()
        elif step is not None:
            self.error = step

    def run(self, first_error, *steps, **settings):
        """Each step is the clock's error for one more window, or a function to call before it."""
        self.error, self.script = first_error, iter(steps)
        run_daemon(lambda: Config(self.folder, **settings))

    def fill(self, *ages):
        with StoreWriter(self.folder) as store:
            for age in ages:
                store.add(made_up_window(START - age, modules=1))

    def ends(self, folder=None):
        with Store(folder or self.folder) as store:
            return [window.ended - START for window in store.windows(Span())]


@pytest.fixture
def machine(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "autofdo_py.daemon")
    return Machine(tmp_path / "store", monkeypatch)


@pytest.mark.parametrize("error", [YEAR, 2 * DAY, -YEAR])
@pytest.mark.parametrize("windows_before", [0, 2, 8])
def test_a_clock_that_is_wrong_for_under_an_hour_deletes_nothing(machine, error, windows_before):
    machine.fill(13 * DAY, DAY)
    errors = [0] * windows_before + [error] * 6 + [0] * 8
    machine.run(*errors)
    assert machine.ends() == [-13 * DAY, -DAY, *(n * 10 * MINUTE for n in range(len(errors)))]


def test_the_first_windows_of_a_store_outlast_a_boot_without_a_clock(machine):
    machine.run(-START, -START, *[0] * 8)
    machine.run(*[0] * 8)
    assert len(machine.ends()) == 18


@pytest.mark.parametrize("error", [YEAR, -YEAR])
def test_a_restart_while_the_clock_is_wrong_deletes_nothing(machine, error):
    machine.fill(DAY)
    machine.run(0, error, error)
    machine.run(error, error)
    machine.run(*[0] * 8)
    assert len(machine.ends()) == 14


def test_old_windows_expire_after_an_hour_and_are_logged(machine, caplog):
    machine.fill(20 * DAY, -YEAR, 15 * DAY, DAY)
    machine.run(*[0] * 7)
    assert machine.ends()[:2] == [-DAY, 0]
    (line,) = [each for each in caplog.messages if "deleted" in each]
    assert line.startswith("deleted 3 windows of 2026-12-2")
    assert line.endswith("for max_age")


def test_a_clock_that_stays_forward_is_believed(machine):
    machine.fill(DAY)
    machine.run(0, *[YEAR] * 7)
    assert machine.ends() == [YEAR + n * 10 * MINUTE for n in range(8)]


def test_its_own_windows_expire_on_time_whatever_the_clock_does(machine):
    machine.fill(DAY)
    machine.run(*[0, YEAR] * 3, max_age=25 * MINUTE)
    assert [end % YEAR for end in machine.ends()] == [30 * MINUTE, 40 * MINUTE, 50 * MINUTE]


def test_windows_deleted_for_size_are_logged(machine, caplog):
    machine.fill(DAY)
    machine.run(0, max_size=1)
    assert machine.ends() == [0]
    assert caplog.text.count("for max_size") == 1


@pytest.mark.parametrize(
    "lose",
    [
        shutil.rmtree,
        lambda folder: (folder / FILE_NAME).unlink(),
        lambda folder: (folder / FILE_NAME).write_bytes(b""),
    ],
)
def test_a_deleted_store_is_made_again(machine, caplog, lose):
    machine.run(0, lambda: lose(machine.folder), 0)
    assert machine.ends() == [10 * MINUTE, 20 * MINUTE]
    assert caplog.text.count("was deleted, moved or overwritten") == 1


def test_a_moved_store_is_left_alone(machine, tmp_path):
    machine.run(0, lambda: machine.folder.rename(tmp_path / "archive"), 0)
    assert machine.ends(tmp_path / "archive") == [0]
    assert machine.ends() == [10 * MINUTE, 20 * MINUTE]


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda file: file.rename(file.with_name("old.sqlite")), "holds other files"),
        (lambda file: file.write_bytes(b"text" * 100), "not a database"),
    ],
)
def test_a_store_that_cannot_be_made_again_ends_the_daemon(machine, lose, cause):
    with pytest.raises(StoreError, match=f"cannot be made again: .*{cause}"):
        machine.run(0, lambda: lose(machine.folder / FILE_NAME), 0)


def test_running_out_of_memory_costs_one_window_and_one_line(machine, caplog):
    def exhaust():
        del machine.sample
        return bytes(1 << 60)

    machine.run(0, lambda: setattr(machine, "sample", exhaust), 0)
    assert machine.ends() == [0, 20 * MINUTE]
    assert "will be retried: out of memory" in caplog.text
    assert "Traceback" not in caplog.text
