"""Exports from stores that are filled with recordings."""

import functools
import http.server
import json
import os
import shutil
import threading
from collections import Counter
from dataclasses import replace

import pytest

import autofdo_py
from autofdo_py import Catalogue, export_profiles
from autofdo_py.binary.identity import identity_of
from autofdo_py.daemon.store import Span, StoreWriter, Window
from autofdo_py.profile.model import Trait, pack
from autofdo_py.samples.counts import Module
from benchmarks.daemon import SERVICE, build_service, made_up_window
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, FIXTURES, autofdo, run

EDITS = {
    "first": ("", ""),
    "moved": ("#include <unistd.h>", "#include <unistd.h>\n\n\nint unused(void) { return 1; }"),
    "edited": ("state = 2;", "state = 2;\n    sink = 0;"),
    "inlinee": ("    x *= 0xbf", "    x += 1;\n    x *= 0xbf"),
}


def store_of(folder, *runs, path="/srv/service"):
    """One window for each binary and its counts, ending at 1000, 2000 and so on."""
    with StoreWriter(folder) as store:
        for number, (binary, counts) in enumerate(runs, 1):
            modules = {
                (Module(path or str(binary), identity_of(binary)), event): each
                for (module, event), each in counts.modules.items()
                if os.path.basename(module.path) == binary.name  # noqa: PTH119
            }
            store.add(Window(1000 * number - 10, 1000 * number, replace(counts, modules=modules)))
    return Catalogue([folder])


@pytest.fixture
def example_store(tmp_path):
    counts = autofdo_py.read_recordings([EXAMPLE_RECORDING])
    store_of(tmp_path / "store", (EXAMPLE_BINARY, counts), path="/srv/tally")
    return tmp_path / "store"


@pytest.fixture(scope="module")
def ran(tmp_path_factory, live_sampling, service):
    @functools.cache
    def build_and_run(edit, *flags):
        folder = tmp_path_factory.mktemp(edit)
        (folder / "service.c").write_text(SERVICE.read_text().replace(*EDITS[edit]))
        binary = build_service(folder / edit, *flags, source=folder / "service.c")
        return binary, autofdo_py.sample_command([str(binary), "200"], source="timer").counts

    return build_and_run


def bodies(conversion):
    (binary,) = conversion.binaries
    return {function.name: body for function, body in binary.profile.functions.items()}


def alone(binary, counts):
    return bodies(autofdo_py.Converter([binary]).convert(counts))


def test_export_and_its_counts_give_the_bytes_of_offline(tmp_path, example_store):
    binary = "-b", EXAMPLE_BINARY
    autofdo("offline", EXAMPLE_RECORDING, *binary, "-o", tmp_path / "expected")
    done = autofdo("export", "--store", example_store, *binary, "-o", tmp_path / "exported")
    autofdo("export", "--store", example_store, "--counts", tmp_path / "counts")
    autofdo("offline", tmp_path / "counts", *binary, "-o", tmp_path / "converted")
    assert len({(tmp_path / n).read_bytes() for n in ("expected", "exported", "converted")}) == 1
    assert "100.0% of the samples" in done.stderr


def test_the_list(example_store):
    build_id = identity_of(EXAMPLE_BINARY).hex()
    row = autofdo("export", "--store", example_store).stdout.splitlines()[1].split()
    assert (row[0], row[2], row[-1]) == ("100.0%", build_id[:12], "/srv/tally")
    (entry,) = json.loads(autofdo("export", "--store", example_store, "--json").stdout)
    assert (entry["id"], entry["first"], entry["last"]) == (build_id, 990, 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-b", EXAMPLE_BINARY, "--since", "7d"], "in that span"),
        (["-b", shutil.which("true")], "no samples in"),
        (["-b", __file__], "not an ELF file"),
        (["--since", "yesterday"], "neither an age"),
        (["-o", "x"], "-o needs -b"),
        (["--store", "absent"], "is not a store"),
        (["-b", EXAMPLE_BINARY, "-o", "store/store.sqlite"], "is not an AutoFDO profile"),
    ],
)
def test_failures_are_one_line_and_write_nothing(tmp_path, example_store, options, message):
    done = autofdo("export", "--store", example_store, *options, check=False, cwd=tmp_path)
    assert done.returncode and done.stderr.count("\n") == 1
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == [example_store]


def test_the_store_of_format_1_still_opens_and_takes_windows(tmp_path):
    folder = shutil.copytree(FIXTURES / "store/version-1", tmp_path / "store")
    builds = Catalogue([folder]).builds()
    assert [(build.path, build.samples) for build in builds] == [
        ("/srv/service", 1355),
        ("/srv/service", 996),
    ]
    held = Counter()
    for (module, _), counts in Catalogue([folder]).counts().modules.items():
        held[module.build_id] += int(counts.addresses["samples"].sum())
    assert held == {build.identity: build.samples for build in builds}
    with StoreWriter(folder) as store:
        store.add(window := made_up_window(1))
        assert list(store.windows(Span(until=2))) == [window]


@pytest.mark.parametrize("other", [("moved",), ("first", "-O3"), ("first", "-Wl,--build-id=none")])
def test_builds_of_the_same_functions_add_up(tmp_path, ran, other):
    old, new = ran("first"), ran(*other)
    export = export_profiles(store_of(tmp_path, old, new), [old[0], new[0]])
    merged, parts = bodies(export.conversion), [alone(*old), alone(*new)]
    for name in ("in_main", "in_thread", "in_child"):
        assert merged[name].total == sum(part[name].total for part in parts)
    assert [+share.contribution.left_out for share in export.builds] == [{}, {}]


def test_an_edited_function_adds_up_on_its_new_lines(tmp_path, ran):
    old, new = ran("first"), ran("edited")
    export = export_profiles(store_of(tmp_path, old, new), [new[0], old[0]])
    merged, before, after = bodies(export.conversion), alone(*old), alone(*new)
    loop = pack(4, 9), pack(5, 9)
    expected = before["in_thread"].counts[loop[0]] + after["in_thread"].counts[loop[1]]
    assert merged["in_thread"].counts[loop[1]] == expected
    assert merged["in_main"].total == before["in_main"].total + after["in_main"].total
    contribution = export.builds[1].contribution
    assert (contribution.followed, contribution.left_out) == (
        {"in_thread": before["in_thread"].total},
        {},
    )


def test_a_new_statement_is_as_hot_as_its_neighbours_in_all_builds(tmp_path, ran):
    old, new = ran("first"), ran("inlinee")
    export = export_profiles(store_of(tmp_path, old, new), [old[0], new[0]])
    (mix,) = bodies(export.conversion)["in_child"].inlined.values()
    assert [mix.counts[pack(line, 5)] for line in (3, 4, 5)] == pytest.approx(
        [mix.counts[pack(2, 5)]] * 3, rel=0.01
    )
    assert not any(traits & Trait.GUESSED for traits in mix.traits.values())


def test_the_summary_counts_only_the_samples_of_the_named_program(tmp_path):
    counts = autofdo_py.read_recordings([EXAMPLE_RECORDING])
    (event,) = counts.samples
    counts.samples[event] *= 20
    store_of(tmp_path / "store", (EXAMPLE_BINARY, counts))
    said = autofdo("export", "--store", "store", "-b", EXAMPLE_BINARY, cwd=tmp_path).stderr
    (build,) = Catalogue([tmp_path / "store"]).builds()
    assert f" of {build.samples:,} {event.name} samples" in said


def test_builds_under_other_names_are_merged_for_one_file_and_kept_apart_for_several(tmp_path, ran):
    old, new = ran("first"), ran("edited")
    catalogue = store_of(tmp_path, old, new, path=None)
    export = export_profiles(catalogue, [old[0], new[0]])
    assert list(export.builds[1].contribution.followed) == ["in_thread"]
    apart = export_profiles(catalogue, [old[0], new[0]], combined=False).conversion.binaries
    assert [binary.path for binary in apart] == [str(old[0]), str(new[0])]


def test_a_build_that_has_not_run_yet_gets_what_still_applies(tmp_path, ran):
    old, new = ran("first"), ran("edited")
    catalogue = store_of(tmp_path, old, path="/srv/edited-1.2")
    with pytest.raises(autofdo_py.AutofdoError, match="its binary was not found"):
        export_profiles(catalogue, [new[0]])
    for named, folders in (
        ([new[0]], [old[0].parent]),
        ([new[0], old[0]], []),
        ([old[0], new[0]], []),
    ):
        conversion = export_profiles(catalogue, named, debug_dirs=folders).conversion
        assert (
            bodies(conversion)["in_thread"].counts[pack(5, 9)]
            == (alone(*old)["in_thread"].counts[pack(4, 9)])
        )
        assert (
            f"the profile is for the source of {new[0]}, which has not run yet" in conversion.notes
        )


def test_naming_only_an_older_build_is_pointed_out(tmp_path, ran):
    old, new = ran("first"), ran("edited")
    export = export_profiles(store_of(tmp_path, old, new), [old[0]], debug_dirs=[new[0].parent])
    assert any(f"source of {old[0]}, but build" in note for note in export.conversion.notes)


def test_a_missing_build_is_reported_and_then_found_through_debuginfod(tmp_path, ran, monkeypatch):
    old, new = ran("first"), ran("edited")
    catalogue = store_of(tmp_path / "store", old, new)
    monkeypatch.delenv("DEBUGINFOD_URLS", raising=False)
    notes = export_profiles(catalogue, [new[0]]).conversion.notes
    assert "left out: its binary was not found" in notes[-1]

    (served := tmp_path / "buildid" / identity_of(old[0]).hex()).mkdir(parents=True)
    run("strip", old[0], "-o", served / "executable")
    run("objcopy", "--only-keep-debug", old[0], served / "debuginfo")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("DEBUGINFOD_URLS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DEBUGINFOD_CACHE_PATH", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            export = export_profiles(catalogue, [new[0]])
        finally:
            server.shutdown()
    assert list(export.builds[1].contribution.followed) == ["in_thread"]
