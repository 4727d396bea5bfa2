"""Real recordings, against what perf and llvm-profgen make of them."""

import re
import shutil
import signal
import subprocess
import time
from collections import Counter

import pytest

from autofdo_py.samples.counts import OUTSIDE, SampleKind
from autofdo_py.samples.perf_data import count_recording
from tests.samples.helpers import only, rows
from tests.support.perfdata import Image
from tests.support.tools import corpus, recording_perf, require_tool, run

PROGRAM = r"""
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
volatile unsigned long sink;
__attribute__((noinline)) void leaf(void) { for (int i = 0; i < 100; i++) sink++; }
int main(int argc, char **argv) {
    if (argc > 2) unlink(argv[0]);
    fork();
    while (clock() < atof(argv[1]) * CLOCKS_PER_SEC)
        for (int i = 0; i < 1000; i++) leaf();
    wait(NULL);
}
"""


@pytest.fixture(scope="module")
def perf():
    return recording_perf()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    path = tmp_path_factory.mktemp("app") / "app"
    run(require_tool("gcc"), "-O2", "-xc", "-", "-o", path, input=PROGRAM)
    return path


def samples_by_path(counts):
    found = Counter()
    for (module, _), each in counts.modules.items():
        found[module.path] += int(each.addresses["samples"].sum())
    return +found


def perfs_samples_by_path(path, *options):
    script = run(require_tool("perf"), "script", "-f", "-G", "-F", "ip,dso", *options, "-i", path)
    paths = re.findall(
        r"^ *[0-9a-f]+ \((/[^/].*?)(?: \(deleted\))?\)$", script.stdout, re.MULTILINE
    )
    return Counter(paths)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "-z",
        "--threads",
        "--threads -z",
        "--buildid-mmap",
        "-B",
        "-g -d --sample-cpu --switch-events",
        "--call-graph dwarf,512",
        "-c 250000 --no-timestamp --per-thread",
        "-e task-clock:u",
    ],
)
def test_modes_of_perf_record(perf, app, tmp_path, options):
    path = tmp_path / "perf.data"
    run(perf, "record", "-N", "-e", "cpu-clock:u", *options.split(), "-o", path, app, 0.05)
    counts = count_recording(path)
    assert samples_by_path(counts) == perfs_samples_by_path(path)
    assert samples_by_path(counts)[str(app)] > 50
    assert counts.warnings == []
    assert len(counts.samples) == 1 + options.count("-e ")
    module, found = next((m, c) for (m, _), c in counts.modules.items() if m.path == str(app))
    if not {"-B", "-z"} & set(options.split()):  # perf lists no build ids when it compresses
        assert module.build_id.hex() in run(require_tool("readelf"), "-n", app).stdout
    if "dwarf" in options:
        listing = run(require_tool("objdump"), "-d", app).stdout
        after_call = int(re.search(r"call.*<leaf>\n *(\w+):", listing)[1], 16)
        assert Counter(rows(found.callers)).most_common(1)[0][0][1] == after_call


def test_group_read(perf, app, tmp_path):
    path = tmp_path / "perf.data"
    run(perf, "record", "-N", "-e", "{cpu-clock,task-clock}:Su", "-o", path, app, 0.05)
    leader = run(perf, "script", "-F", "event,ip,dso", "-i", path).stdout
    expected = len(re.findall(rf"cpu-clock.*\({re.escape(str(app))}\)", leader))
    assert samples_by_path(count_recording(path))[str(app)] == expected > 50


def test_pipe_from_perf_of_a_deleted_program(perf, app, tmp_path):
    copy = shutil.copy(app, tmp_path / "copy")
    command = [perf, "record", "-e", "cpu-clock:u", "-o", "-", copy, "0.05", "unlink"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        counts = count_recording(process.stdout)
    assert only(counts, str(copy)).samples > 0.8 * counts.samples.total() > 50


def test_perf_killed(perf, app, tmp_path):
    path = tmp_path / "perf.data"
    command = [perf, "record", "-m", "2", "-e", "cpu-clock:u", "-o", path, app, "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 16_000):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    counts = count_recording(path)
    assert only(counts, str(app)).samples > 50
    assert "did not finish" in counts.warnings[0]


@pytest.mark.parametrize(
    "name",
    [
        "perf.data.forkexit-3.8",
        "perf.data.remmap-3.2",
        "perf.data.i686-3.4",
        "perf.data.armv7.perf_3.14-3.8",
        "perf.data.raw_callgraph_branch-3.4",
        "perf.data.weight_struct",
        "perf.data.zstd",
    ],
)
def test_public_recordings_fall_in_the_files_that_perf_names(name):
    def in_user_space(found):
        return {path: n for path, n in found.items() if path[0] == "/" and ".ko" not in path}

    ours = in_user_space(samples_by_path(count_recording(corpus(name))))
    theirs = in_user_space(perfs_samples_by_path(corpus(name)))
    assert ours == {path: n for path, n in theirs.items() if not path.startswith("/tmp/perf-")}


def test_real_lbr_in_other_encodings(tmp_path):
    plain = count_recording(corpus("test.lbr"))
    image = Image.read(corpus("test.lbr"))
    (tmp_path / "zstd").write_bytes(image.compressed(piece=60_000).file())
    (tmp_path / "pipe").write_bytes(image.pipe())
    image.directory(tmp_path / "threads")
    assert all(count_recording(path) == plain for path in tmp_path.iterdir())


def test_real_lbr_equals_llvm_profgen(tmp_path):
    script, output = tmp_path / "script", tmp_path / "raw"
    options = "-f", "-F", "ip,brstack", "--show-mmap-events"
    script.write_text(
        run(require_tool("perf"), "script", *options, "-i", corpus("test.lbr")).stdout
    )
    options = f"--binary={corpus('test.binary')}", f"--perfscript={script}", f"--output={output}"
    run(require_tool("llvm-profgen-19", "llvm-profgen"), "--skip-symbolization", *options)
    theirs = {"-": {}, "->": {}}
    for first, arrow, second, samples in re.findall(r"(\w+)(->?)(\w+):(\d+)", output.read_text()):
        source = int(first, 16) if int(first, 16) < 2**63 else int(OUTSIDE)
        theirs[arrow][source, int(second, 16)] = int(samples)

    counts = count_recording(corpus("test.lbr"))
    assert [event.kind for event in counts.samples] == [SampleKind.BRANCH_STACK]
    ours = next(each for (m, _), each in counts.modules.items() if m.path.endswith("test.binary"))
    # llvm-profgen leaves out the PLT, and branches whose target is not in the binary.
    text = range(0xB00, 2**63)
    assert {key: n for key, n in rows(ours.ranges).items() if key[0] in text} == theirs["-"]
    assert {key: n for key, n in rows(ours.branches).items() if key[1] in text} == theirs["->"]
