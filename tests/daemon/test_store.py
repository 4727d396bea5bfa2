import os
import shutil
import sqlite3
import stat
from contextlib import closing
from dataclasses import replace

import pytest

from autofdo_py import Catalogue, RecordingCounts
from autofdo_py.daemon.store import FILE_NAME, Span, Store, StoreError, StoreWriter
from autofdo_py.samples.counts_file import decode_counts
from benchmarks.daemon import TIMER, made_up_window, whole_windows, writer_kills
from tests.support.tools import FIXTURES


def fill(folder, *ends, **shape):
    windows = [made_up_window(end, **shape) for end in ends]
    with StoreWriter(folder) as store:
        for window in windows:
            store.add(window)
    return windows


def ends(store):
    return [window.ended for window in store.windows(Span())]


def execute(folder, statement):
    with closing(sqlite3.connect(folder / FILE_NAME)) as db, db:
        db.execute(statement)


def test_windows_come_back_as_they_were_while_the_writer_is_open(tmp_path):
    windows = fill(tmp_path, 10, 20)
    with StoreWriter(tmp_path), Store(tmp_path) as store:
        assert list(store.windows(Span())) == windows
        (window,) = store.windows(Span(15), [b"\2" * 20])
    assert [module.path for module, _ in window.counts.modules] == ["/srv/app1"]


def test_stores_add_up_once_each_and_adjoining_spans_share_nothing(tmp_path):
    windows = fill(tmp_path / "a", 10, 20, 30) + fill(tmp_path / "b", 25)
    stores = [tmp_path / "a", tmp_path / "b", tmp_path / "b/../a"]
    early, late = Catalogue(stores, until=20), Catalogue(stores, since=20)
    assert early.counts() == windows[0].counts
    assert late.counts() == RecordingCounts.sum([window.counts for window in windows[1:]])
    assert [(b.samples, b.first, b.last) for b in late.builds()] == [(150, 19, 30)] * 3
    with pytest.raises(StoreError, match="in that span; there are some from"):
        Catalogue(stores, since=31).builds()


def test_a_path_need_not_be_text(tmp_path):
    window = made_up_window(10, modules=1)
    (((module, _), counts),) = window.counts.modules.items()
    odd = replace(module, path=os.fsdecode(b"/a\xff\n'b"))
    with StoreWriter(tmp_path / "a?b#c") as store:
        store.add(window._replace(counts=RecordingCounts({(odd, TIMER): counts})))
    assert Catalogue([tmp_path / "a?b#c"]).builds()[0].path == odd.path


def test_retention_by_age_and_size(tmp_path):
    fill(tmp_path, *range(20), addresses=2000)
    with StoreWriter(tmp_path) as store:
        assert store.delete_through(store.last_before(Span(5))) == (5, 0, 4)
        assert ends(store) == list(range(5, 20))
        store.shrink(200_000)
        assert 150_000 < (tmp_path / FILE_NAME).stat().st_size <= 200_000
        assert ends(store) == list(range(20 - whole_windows(tmp_path), 20))
        store.shrink(1)
        assert ends(store) == [19]


def test_a_store_is_made_private(tmp_path):
    tmp_path.chmod(0o777)
    fill(tmp_path, 1)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (tmp_path, *tmp_path.iterdir())] == [
        0o700,
        0o600,
    ]


def test_folders_that_a_writer_refuses(tmp_path, monkeypatch):
    with StoreWriter(tmp_path / "busy"), pytest.raises(StoreError, match="another daemon"):
        StoreWriter(tmp_path / "busy")
    with pytest.raises(StoreError, match="holds other files"):
        StoreWriter(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StoreError, match="another user"):
        StoreWriter(tmp_path / "busy")


@pytest.mark.parametrize("opener", [Store, StoreWriter])
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("PRAGMA user_version = 3", "format 3.*upgrade"),
        ("PRAGMA application_id = 1", "not a store"),
    ],
)
def test_other_formats_are_refused_untouched(tmp_path, opener, statement, message):
    fill(tmp_path, 1)
    execute(tmp_path, statement)
    before = (tmp_path / FILE_NAME).read_bytes()
    with pytest.raises(StoreError, match=message):
        opener(tmp_path)
    assert (tmp_path / FILE_NAME).read_bytes() == before


def test_absence_and_damage_are_named(tmp_path):
    with pytest.raises(StoreError, match="is not a store"):
        Store(tmp_path)
    fill(tmp_path, 1)
    for value in ("x'00'", "7"):
        execute(tmp_path, f"UPDATE counts SET data = {value}")
        with pytest.raises(StoreError, match="cannot read the store"):
            Catalogue([tmp_path]).counts()
    execute(tmp_path, "UPDATE counts SET path = 7")
    with pytest.raises(StoreError, match="cannot read the store"):
        Catalogue([tmp_path]).builds()
    (tmp_path / FILE_NAME).write_bytes(b"text" * 100)
    with pytest.raises(StoreError, match="not a database"):
        Store(tmp_path)


def test_the_check_of_whole_windows_notices_a_missing_row(tmp_path):
    fill(tmp_path, 1)
    execute(tmp_path, "DELETE FROM counts WHERE rowid = 1")
    with pytest.raises(RuntimeError, match="holds 100 of its 150"):
        whole_windows(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_windows_stay_whole_when_the_writer_is_killed(tmp_path):
    assert writer_kills(tmp_path, 25)["whole windows"]


def test_a_store_of_version_1_is_migrated_by_a_writer_and_keeps_its_windows(tmp_path):
    folder = shutil.copytree(FIXTURES / "store/version-1", tmp_path / "store")

    def contents():
        with closing(sqlite3.connect(folder / "store.sqlite")) as db:
            tables = [
                db.execute(f"SELECT * FROM {name}").fetchall() for name in ("windows", "counts")
            ]
            return db.execute("PRAGMA user_version").fetchone()[0], tables

    _, before = contents()
    Store(folder).close()
    assert contents() == (1, before)
    StoreWriter(folder).close()
    assert contents() == (2, before)
    assert all(decode_counts(row[-1]).modules for row in before[1])


def test_a_store_of_version_2_opens_with_its_probes(tmp_path):
    folder = shutil.copytree(FIXTURES / "store/version-2", tmp_path / "store")
    StoreWriter(folder).close()
    (build,) = Catalogue([folder]).builds()
    assert (build.path, build.samples) == ("/srv/probed", 11_104)
    (counts,) = Catalogue([folder]).counts().modules.values()
    rows = map(len, (counts.directions, counts.targets, counts.values))
    assert (counts.samples, counts.hits, *rows) == (11_104, 3123, 12, 4, 18)
