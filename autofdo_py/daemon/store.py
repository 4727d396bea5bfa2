"""The store: one SQLite file that holds the address counts of each window, until it expires.

It uses a rollback journal. Unlike a write-ahead log, that can be read on a full or read-only disk,
and a copy of the one file is a whole store. In return readers must keep their statements short.
"""

import fcntl
import math
import os
import sqlite3
import stat
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from autofdo_py.samples.counts import AddressCounts, Event, Module, RecordingCounts
from autofdo_py.samples.counts_file import decode_counts, encode_counts
from autofdo_py.support.errors import AutofdoError
from autofdo_py.support.paths import StrPath

FORMAT_VERSION = 2
FILE_NAME = "store.sqlite"

_APPLICATION_ID = int.from_bytes(b"AFDO")
_LOCK_WAIT_SECONDS = 20
_WINDOWS_PER_STATEMENT = 500
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE windows (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started REAL NOT NULL,
    ended REAL NOT NULL,
    totals BLOB NOT NULL
);
CREATE TABLE counts (
    window INTEGER NOT NULL REFERENCES windows ON DELETE CASCADE,
    build BLOB NOT NULL,
    path BLOB NOT NULL,
    samples INTEGER NOT NULL,
    data BLOB NOT NULL
);
CREATE INDEX counts_by_window ON counts (window, build, path, samples);
COMMIT;
"""

STEADY_SECONDS = 3600
_STEP_SECONDS = 60
"""Smaller changes of the clock are taken for drift and its correction."""


class StoreError(AutofdoError):
    """A store cannot be opened, read or written."""


class Span(NamedTuple):
    """Unix times. A window belongs to the span in which it ended."""

    since: float = -math.inf
    until: float = math.inf


class Window(NamedTuple):
    """One stretch of sampling. Every module in `counts` has a build id or a hash of its code."""

    started: float
    ended: float
    counts: RecordingCounts


class Sighting(NamedTuple):
    """A build that was sampled under one path."""

    build: bytes
    path: str
    samples: int
    first: float
    last: float


class Deleted(NamedTuple):
    """How many windows were deleted, and when the earliest and the latest of them ended."""

    windows: int
    first: float
    last: float


class Store:
    """Reads a store, which a daemon may be writing meanwhile."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self._file = self.folder / FILE_NAME
        with ExitStack() as cleanup, self._errors("open"):
            self._prepare(cleanup)
            # Not read-only, since a reader must be able to undo what a killed writer left.
            address = f"{self._file.absolute().as_uri()}?mode=rw"
            self._db = sqlite3.connect(address, uri=True, timeout=_LOCK_WAIT_SECONDS)
            cleanup.callback(self._db.close)
            self._check_format()
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def sightings(self, span: Span) -> Iterator[Sighting]:
        """What was sampled, without reading any counts. A build and path can come up repeatedly."""
        ids = self._window_ids(span)
        for start in range(0, len(ids), _WINDOWS_PER_STATEMENT):
            batch = ids[start : start + _WINDOWS_PER_STATEMENT]
            for row in self._query(
                "SELECT build, path, sum(samples), min(started), max(ended) "
                "FROM windows JOIN counts ON window = id "
                "WHERE id BETWEEN ? AND ? AND ended >= ? AND ended < ? GROUP BY build, path",
                (batch[0], batch[-1], *span),
            ):
                if tuple(map(type, row)) != (bytes, bytes, int, float, float):
                    raise self._damaged("a row holds values of the wrong type")
                yield Sighting(row[0], os.fsdecode(row[1]), *row[2:])

    def windows(self, span: Span, builds: Collection[bytes] | None = None) -> Iterator[Window]:
        """The windows in the order of writing, with the modules of these builds, or of all."""
        only = "" if builds is None else f"AND build IN ({', '.join('?' * len(builds))})"
        for number in self._window_ids(span):
            rows = self._query(
                "SELECT started, ended, totals, data FROM windows "
                f"LEFT JOIN counts ON window = id {only} WHERE id = ?",
                (*(builds or ()), number),
            )
            if rows:  # unless it has just expired
                started, ended, totals, _ = rows[0]
                blobs = [totals, *(data for *_, data in rows if data is not None)]
                yield Window(started, ended, RecordingCounts.sum([*map(self._decode, blobs)]))

    def _decode(self, blob: object) -> RecordingCounts:
        if not isinstance(blob, bytes):
            raise self._damaged("a row holds no counts")
        try:
            return decode_counts(blob)
        except AutofdoError as error:
            raise self._damaged(error) from error

    def _damaged(self, cause: object) -> StoreError:
        return StoreError(f"cannot read the store {self.folder}: {cause}")

    def _window_ids(self, span: Span) -> list[int]:
        found = self._query(
            "SELECT id FROM windows WHERE ended >= ? AND ended < ? ORDER BY id", span
        )
        return [number for (number,) in found]

    def _query(self, statement: str, values: tuple[object, ...] = ()) -> list[Any]:
        with self._errors("read"):
            return self._db.execute(statement, values).fetchall()

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _prepare(self, cleanup: ExitStack) -> None:
        try:
            mode = self._file.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            mode = 0
        if not stat.S_ISREG(mode):
            raise StoreError(
                f"{self.folder} is not a store: it holds no {FILE_NAME}; "
                "name the folder that the daemon was given"
            )

    def _check_format(self) -> None:
        if not self._pragma("page_count"):
            raise StoreError(f"the store {self.folder} is empty; let the daemon run first")
        if self._pragma("application_id") != _APPLICATION_ID:
            raise StoreError(f"{self._file} is not a store of autofdo-py; name another folder")
        if (version := self._pragma("user_version")) > FORMAT_VERSION:
            raise StoreError(
                f"the store {self.folder} has format {version}, and this autofdo-py knows formats "
                f"up to {FORMAT_VERSION}; upgrade autofdo-py"
            )

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        failed = f"cannot {verb} the store {self.folder}"
        try:
            yield
        except PermissionError as error:
            raise StoreError(f"{failed}: {error.strerror}; only its owner may use it") from error
        except OSError as error:
            raise StoreError(f"{failed}: {error.strerror}") from error
        except sqlite3.Error as error:
            raise StoreError(f"{failed}: {error}") from error


class StoreWriter(Store):
    """Makes the store if it is new, keeps it private, and locks out other writers."""

    def add(self, window: Window) -> int:
        """Write a window whole, or not at all. Return its id, which is higher than all before."""
        by_module: dict[Module, dict[tuple[Module, Event], AddressCounts]] = defaultdict(dict)
        samples: Counter[Module] = Counter()
        for (module, event), counts in window.counts.modules.items():
            by_module[module][module, event] = counts
            samples[module] += counts.samples
        rows = [
            (m.build_id, os.fsencode(m.path), samples[m], encode_counts(RecordingCounts(parts)))
            for m, parts in by_module.items()
        ]
        totals = encode_counts(replace(window.counts, modules={}))
        with self._errors("write to"), self._db:
            number = self._db.execute(
                "INSERT INTO windows VALUES (NULL, ?, ?, ?)", (window.started, window.ended, totals)
            ).lastrowid
            self._db.executemany(
                "INSERT INTO counts VALUES (?, ?, ?, ?, ?)", [(number, *row) for row in rows]
            )
        return number or 0

    def redate(self, ends: Mapping[int, float]) -> None:
        """Move windows, given by id, so that they end at these times."""
        with self._errors("write to"), self._db:
            self._db.executemany(
                "UPDATE windows SET started = started + :end - ended, ended = :end WHERE id = :id",
                [{"id": number, "end": end} for number, end in ends.items()],
            )

    def last_before(self, span: Span) -> int:
        """The id of the last window that ended before a span, or 0.

        One that was written after a window in the span is not older than that window, whatever
        its date says, and does not count.
        """
        ((number,),) = self._query(
            "SELECT max(id) FROM windows WHERE ended < ? AND id < "
            "(SELECT ifnull(min(id), ?) FROM windows WHERE ended >= ? AND ended < ?)",
            (span.since, math.inf, *span),
        )
        return number or 0

    def delete_through(self, last_id: int) -> Deleted | None:
        """Delete a window and all that were written before it."""
        with self._errors("shrink"), self._db:
            return _summary(self._delete_through(last_id))

    def shrink(self, max_bytes: int) -> Deleted | None:
        """Delete the oldest windows until the rest fit, or only the last is left."""
        ends: list[float] = []
        with self._errors("shrink"), self._db:
            while self.size() > max_bytes:
                oldest = self._query("SELECT id FROM windows ORDER BY id LIMIT 2")
                if len(oldest) < 2:
                    break
                ends += self._delete_through(oldest[0][0])
        return _summary(ends)

    def _delete_through(self, last_id: int) -> list[float]:
        rows = self._query("SELECT ended FROM windows WHERE id <= ?", (last_id,))
        self._db.execute("DELETE FROM windows WHERE id <= ?", (last_id,))
        return [ended for (ended,) in rows]

    def is_lost(self) -> bool:
        """Whether the open file has been deleted, moved, replaced or overwritten."""
        try:
            is_in_place = os.path.samestat(self._file.stat(), self._file_status)
            return not is_in_place or self._pragma("application_id") != _APPLICATION_ID
        except sqlite3.OperationalError:
            return False  # it is locked, or the disk has failed, and either may pass
        except (OSError, sqlite3.DatabaseError):
            return True

    def size(self) -> int:
        """The bytes in use."""
        with self._errors("read"):
            pages = self._pragma("page_count") - self._pragma("freelist_count")
            return pages * self._pragma("page_size")

    def _prepare(self, cleanup: ExitStack) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder_fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        cleanup.callback(os.close, folder_fd)
        try:
            fcntl.flock(folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"another daemon is writing to {self.folder}; stop it, or name another store"
            ) from None
        names = {*os.listdir(folder_fd)} - {"lost+found"}  # noqa: PTH208
        if names and FILE_NAME not in names:
            raise StoreError(f"{self.folder} holds other files; name a new or empty folder")
        self._make_private(folder_fd, 0o700)
        file_fd = os.open(
            FILE_NAME, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600, dir_fd=folder_fd
        )
        try:
            self._make_private(file_fd, 0o600)
            self._file_status = os.fstat(file_fd)
        finally:
            os.close(file_fd)

    def _make_private(self, fd: int, mode: int) -> None:
        if os.fstat(fd).st_uid != os.geteuid():
            raise StoreError(
                f"the store {self.folder} belongs to another user, who would see what everyone "
                "runs; name a folder of the daemon's own user"
            )
        os.fchmod(fd, mode)

    def _check_format(self) -> None:
        if not self._pragma("page_count") or not self._pragma("schema_version"):
            self._db.executescript(_SCHEMA)
        super()._check_format()
        if self._pragma("user_version") < FORMAT_VERSION:
            # Version 2 differs only in holding counts of version 2, beside any of version 1.
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        # Wiping deleted pages would take journal space, which a full disk does not have.
        self._db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = OFF")


def _summary(ends: list[float]) -> Deleted | None:
    return Deleted(len(ends), min(ends), max(ends)) if ends else None


class _Stored(NamedTuple):
    window_id: int
    ended: float
    uptime: float


class Retention:
    """Expires the windows of one store, though the clock that dates them may be wrong for a while.

    The time since boot cannot be set, so a change in its distance from the clock shows that the
    clock was stepped. The clock is believed once it has run for an hour without a step.
    """

    def __init__(self, store: StoreWriter) -> None:
        self._store = store
        self._steady_since = _uptime()
        self._boot_time = time.time() - self._steady_since
        self._in_doubt: deque[_Stored] = deque()
        """The windows stored since the clock was last believed, whose dates may be wrong."""

    def note_stored(self, window_id: int, ended: float) -> None:
        self._in_doubt.append(_Stored(window_id, ended, _uptime()))

    def expire(self, max_age: float) -> Deleted | None:
        """Delete the windows that are known to be older than this many seconds."""
        now, uptime = time.time(), _uptime()
        if abs(now - uptime - self._boot_time) > _STEP_SECONDS:
            self._steady_since = uptime
        self._boot_time = now - uptime

        last_id = 0
        while self._in_doubt and uptime - self._in_doubt[0].uptime > max_age:
            last_id = self._in_doubt.popleft().window_id
        if uptime - self._steady_since >= STEADY_SECONDS:
            self._correct_dates()
            kept = Span(now - max_age, now + _STEP_SECONDS)
            last_id = max(last_id, self._store.last_before(kept))
        return self._store.delete_through(last_id)

    def _correct_dates(self) -> None:
        """Windows dated by a clock that was behind would otherwise expire early."""
        ends = {
            each.window_id: self._boot_time + each.uptime
            for each in self._in_doubt
            if abs(self._boot_time + each.uptime - each.ended) > _STEP_SECONDS
        }
        self._in_doubt.clear()  # first, or a full disk would keep expiry from making room
        self._store.redate(ends)


def _uptime() -> float:
    """Unlike time.monotonic, this goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
