"""The drop-in commands, called as GCC's bootstrap and testsuite call the originals."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from autofdo_py import read_profile, read_recordings
from autofdo_py.profile.model import Instance
from tests.afdo.profiles import LINE, F, theirs
from tests.end_to_end.judges import calls_in, optimized_step
from tests.end_to_end.workshop import Converted, bare, command
from tests.support import perfdata as pd
from tests.support.tools import EXAMPLE_BINARY, EXAMPLE_RECORDING, gcc, pmusim, require_tool, run

FILES = {"BIN": EXAMPLE_BINARY, "PERF": EXAMPLE_RECORDING}


@pytest.fixture
def links(tmp_path):
    """A folder of symbolic links with the originals' names."""
    (folder := tmp_path / "links").mkdir()
    for name in "create_gcov", "profile_merger", "dump_gcov":
        (folder / name).symlink_to(Path(sys.executable).with_name("autofdo-py"))
    return folder


def spelled(line, **files):
    words = line.split()
    for name, path in (FILES | files).items():
        words = [word.replace(name, os.fspath(path)) for word in words]
    return words


@pytest.mark.parametrize(
    ("line", "release"),
    [
        ("-binary BIN -gcov OUT -profile PERF -gcov_version 1", 11),
        ("-binary BIN -gcov OUT -profile PERF -gcov_version 2", 12),
        ("-binary BIN -gcov OUT -profile PERF -profiler perf -gcov_version 3", 16),
        ("--binary BIN --profile=PERF -gcov_version=1 --gcov=OUT", 11),
        ("--binary BIN --profile=PERF -gcov_version=2 --gcov=OUT", 12),
        ("--binary BIN --profile=PERF --profiler=perf_spe --gcov_version=3 --gcov=OUT", 16),
        ("-use_lbr -binary=BIN -nodebug_dump -profile=PERF -gcov=OUT", 12),
        ("--use_lbr=false --sample_threshold_frac 0.1 --binary=BIN --profile=PERF --gcov=OUT", 12),
    ],
)
def test_command_lines_give_what_offline_gives(shop, line, release):
    output = shop.new_path(".fda")
    assert command("create_gcov", *spelled(line, OUT=output))[:2] == (0, "")
    same = shop.convert(EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "--gcc", str(release))
    assert output.read_bytes() == same.path.read_bytes()


def test_defaults_and_a_flag_file_through_a_link(shop, links):
    shutil.copy(EXAMPLE_RECORDING, shop.folder / "perf.data")
    flags = shop.save(f"# the program\n--binary={EXAMPLE_BINARY}\n".encode())
    run(links / "create_gcov", f"--flagfile={flags}", cwd=shop.folder)
    printed = run(links / "dump_gcov", "fbdata.afdo", cwd=shop.folder).stdout
    assert printed.startswith("take total:")


@pytest.mark.parametrize(("host", "release"), [(12, 14), (15, 14), (11, 16), (14, 16)])
def test_the_loops_of_a_bootstrap(compiled, shop, links, host, release):
    """Each stage is recorded as prev-gcc/cc1 and then renamed; lto1 runs in neither recording."""
    folder, version = shop.folder, "3" if release == 16 else "2"
    recordings = []
    for stage, compiler in ("stage1-gcc", host), ("prev-gcc", release):
        (folder / "prev-gcc").mkdir()
        binary = compiled("known.c", "-Wl,--build-id", compiler=gcc(compiler))
        cc1 = shutil.copy(binary, folder / "prev-gcc/cc1")
        recordings.append(pmusim(shop.new_path(".data"), cc1, options=("--period", 1009)))
        (folder / "prev-gcc").rename(folder / stage)

    def convert(binary, recording, output):
        profiler = ["-profiler", "perf"] * (release == 16)
        flags = "-binary", binary, "-gcov", output, "-profile", recording, *profiler
        return run(links / "create_gcov", *flags, "-gcov_version", version, cwd=folder).stderr

    def merge(*names, output):
        flags = "--output_file", output, "-gcov_version", version
        run(links / "profile_merger", *names, *flags, cwd=folder)
        return folder / output

    assert "warning" not in convert("stage1-gcc/cc1", recordings[0], "a.fda")
    assert "warning" not in convert("prev-gcc/cc1", recordings[1], "b.fda")
    said = convert("prev-gcc/cc1", EXAMPLE_RECORDING, "c.fda")
    assert "warning: c.fda is empty" in said
    assert "the work with --binary" in said
    assert "warning: d.fda is empty" in convert("stage1-gcc/cc1", recordings[1], "d.fda")
    cc1 = merge("a.fda", "b.fda", "c.fda", "d.fda", output="cc1.fda")
    assert read_profile(cc1).version == int(version)
    calls = calls_in(optimized_step(gcc(release), cc1, folder))
    assert calls["often"] / calls["seldom"] == pytest.approx(7, rel=0.15)
    for empty in folder / "c.fda", merge("c.fda", "d.fda", output="lto1.fda"):
        assert "(hot)" not in optimized_step(gcc(release), empty, folder)


def test_few_samples_or_none_are_only_a_warning(shop):
    image = pd.Image.read(EXAMPLE_RECORDING)
    samples = [record for record in image.records if image.kind(record) == 9]
    for kept, warning in (samples[100:102], "only 2 samples"), ([], "is empty"):
        records = [each for each in image.records if image.kind(each) != 9 or each in kept]
        recording = shop.save(pd.replace(image, records=records).file())
        output = shop.new_path(".fda")
        line = "-binary BIN -profile PERF -gcov OUT -gcov_version 2"
        status, _, said = command("create_gcov", *spelled(line, PERF=recording, OUT=output))
        assert (status, warning in said.splitlines()[-1]) == (0, True), said
        assert bool(read_profile(output).profile.functions) == bool(kept)


def test_a_binary_that_was_rebuilt_is_still_an_error(compiled, shop):
    binary = shutil.copy(compiled("known.c"), shop.folder / "app")
    recording = pmusim(shop.new_path(".data"), binary, 1000)
    shutil.copy(compiled("known.c", "-O1"), binary)
    words = spelled(
        "-binary BIN -profile PERF -gcov OUT", BIN=binary, PERF=recording, OUT=shop.new_path("")
    )
    status, _, said = command("create_gcov", *words)
    assert (status, "is not the build that was recorded" in said) == (1, True)


def as_text(counts, newline="\n"):
    def lines(table, form):
        rows = zip(table.keys.tolist(), table["samples"].tolist(), strict=True)
        listed = [form.format(*keys, n) for keys, n in rows if max(keys) < 2**63]
        return [str(len(listed)), *listed]

    lists = (
        lines(counts.ranges, "{:x}-{:x}:{}")
        + lines(counts.addresses, "{:x}:{}")
        + lines(counts.branches, "{:x}->{:x}:{}")
    )
    return newline.join([*lists, ""]).encode()


@pytest.fixture(scope="module")
def old_dwarf(compiled, tmp_path_factory):
    """A build that create_gcov 0.19 can read, and its samples as text."""
    binary = compiled("known.c", "-gdwarf-4", "-no-pie")
    recording = pmusim(tmp_path_factory.mktemp("text") / "data", binary, options=("--period", 211))
    modules = read_recordings([recording]).modules
    return binary, recording, next(c for (m, _), c in modules.items() if m.path == str(binary))


@pytest.mark.parametrize("newline", ["\n", " \r\n\r\n"])
def test_text_samples_give_the_counts_of_the_original(shop, old_dwarf, newline):
    binary, recording, counts = old_dwarf
    ours, theirs = shop.new_path(".fda"), shop.new_path(".fda")
    line = "--binary=BIN --profile=PERF --gcov=OUT --gcov_version=1"
    run(require_tool("create_gcov"), *spelled(line, BIN=binary, PERF=recording, OUT=theirs))
    text = shop.save(as_text(counts, newline))
    words = spelled(line, BIN=binary, PERF=text, OUT=ours)
    assert command("create_gcov", "--profiler=text", *words)[0] == 0
    found, expected = (Converted(path, bare(path), "") for path in (ours, theirs))
    for name in "often", "seldom", "usual":
        assert found.body(name).head == expected.body(name).head > 1
        assert max(found.body(name).counts.values()) == max(expected.body(name).counts.values())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "ends before the length of its FROM-TO:COUNT list"),
        (b"2\n10-20:3\n0\n0\n", "line 3 is not FROM-TO:COUNT"),
        (b"0\n0\n5\n10->20:3\n", "ends after 1 of 5"),
        (b"0\n0\n0\n10->20:3\n", "line 4 follows the last list"),
        (b"PERFILE2\xff", "line 1 is not the length"),
    ],
)
def test_bad_text_samples(shop, text, cause):
    line = "-profiler text -binary BIN -profile PERF -gcov OUT"
    words = spelled(line, PERF=shop.save(text), OUT=shop.new_path(""))
    status, _, said = command("create_gcov", *words)
    assert (status, cause in said) == (1, True), said


def test_the_merger_and_the_dump_agree_with_the_originals(shop, old_dwarf):
    binary, recording, _ = old_dwarf
    raw, ours = shop.new_path(".fda"), shop.new_path(".fda")
    line = "--binary=BIN --profile=PERF --gcov=OUT --gcov_version=1"
    run(require_tool("create_gcov"), *spelled(line, BIN=binary, PERF=recording, OUT=raw))
    assert command("profile_merger", raw, "--output_file", ours, raw, "-gcov_version", "1")[0] == 0
    once, twice = (Converted(path, bare(path), "") for path in (raw, ours))
    assert twice.counts == {place: 2 * count for place, count in once.counts.items()}
    for path in raw, ours, shop.convert(recording, "-b", binary, "--gcc", "11").path:
        expected = run(require_tool("dump_gcov"), "--gcov_version=1", path).stdout
        assert command("dump_gcov", path)[1] == expected


def test_the_merger_adds_the_originals_profiles_as_they_are(shop):
    short, long = (theirs(shop, {F: Instance(n, {0: n, LINE: 0})}) for n in (10, 90))
    assert command("profile_merger", short, long, "--output_file", short)[0] == 0
    assert read_profile(short).profile.functions == {F: Instance(100, {0: 100, LINE: 0})}


def test_the_merger_refuses_another_version(shop):
    profile = shop.convert(EXAMPLE_RECORDING, "-b", EXAMPLE_BINARY, "--no-extensions").path
    status, _, said = command("profile_merger", profile, "-output_file", profile, "-gcov_version=3")
    assert (status, f"{profile} is file version 2" in said) == (1, True)
