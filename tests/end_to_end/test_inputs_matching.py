"""Which samples belong to which binary, with build ids and without, for one binary and several."""

import os
import shutil

import pytest

from autofdo_py import read_profile
from autofdo_py.binary.elf import ElfFile
from tests.end_to_end.workshop import (
    NO_ID,
    PROGRAM,
    Recorded,
    add_stacks,
    address_of,
    build,
    command,
    map_binary,
    simulate,
    stacks_of,
    without_build_ids,
)
from tests.support import perfdata as pd

BOTH_KINDS = pytest.mark.parametrize("attr", [pd.TIMER, pd.LBR], ids=["timer", "branches"])
REORDERED = PROGRAM[::-1]


def recording_of(shop, attr, *runs):
    """Write a recording without build ids; each run is a `Recorded` and the path it ran from."""
    writer = pd.Writer(attr)
    for pid, (recorded, path) in enumerate(runs, 1):
        map_binary(writer, recorded.binary, pid, path=path, with_id=False, inode=(pid, 1))
        add_stacks(writer, stacks_of(recorded), pid)
    return shop.save(writer.image().file())


def installed(recorded, path):
    path.parent.mkdir(exist_ok=True)
    return shutil.copy(recorded.binary, path)


@BOTH_KINDS
@pytest.mark.parametrize("rebuild", [("-O3",), ("-Os",), ("-fno-omit-frame-pointer",)])
def test_a_rebuild_is_refused(shop, attr, rebuild):
    path = installed(shop.recorded(NO_ID, *rebuild), shop.folder / "app")
    recording = recording_of(shop, attr, (shop.recorded(NO_ID), path))
    assert f"{path} is not the build that was recorded" in shop.refusal(recording, "-b", path)


@pytest.mark.parametrize("options", ["-B", "-z"])
@pytest.mark.parametrize("flags", [(), (NO_ID,)])
def test_a_rebuild_after_perf_record_is_refused(shop, options, flags):
    binary = installed(shop.recorded(*flags), shop.folder / "app")
    recording = shop.perf(binary, 30_000, 30_000, options=f"-e cpu-clock:u -c 100000 {options}")
    assert "step" in shop.convert(recording, "-b", binary).measured.names
    build(binary, *flags, sources=REORDERED)
    assert "is not the build that was recorded" in shop.refusal(recording, "-b", binary)


@BOTH_KINDS
@pytest.mark.parametrize("other", [{}, {"sources": REORDERED}], ids=["same code", "other code"])
def test_two_programs_of_one_name_are_never_added(shop, attr, other):
    ours, theirs = shop.recorded(NO_ID), shop.recorded(NO_ID, **other)
    runs = [
        (each, installed(each, shop.folder / name / "app"))
        for name, each in (("a", ours), ("b", theirs))
    ]
    both = recording_of(shop, attr, *runs)
    for run in runs:
        alone = shop.convert(recording_of(shop, attr, run), "-b", run[1])
        assert shop.convert(both, "-b", run[1]).data == alone.data


@BOTH_KINDS
def test_of_namesakes_elsewhere_only_one_that_fits_is_taken(shop, attr):
    ours, theirs = shop.recorded(NO_ID), shop.recorded(NO_ID, sources=REORDERED)
    alone = shop.convert(recording_of(shop, attr, (ours, "/a/app")), "-b", ours.binary)
    both = recording_of(shop, attr, (ours, "/a/app"), (theirs, "/b/app"))
    assert shop.convert(both, "-b", ours.binary).data == alone.data
    twins = recording_of(shop, attr, (ours, "/a/app"), (ours, "/b/app"))
    assert "could be any of /a/app, /b/app" in shop.refusal(twins, "-b", ours.binary)


@BOTH_KINDS
def test_a_rebuild_during_the_recording_is_left_out(shop, attr):
    old, new = shop.recorded(NO_ID, sources=REORDERED), shop.recorded(NO_ID)
    both = shop.convert(
        recording_of(shop, attr, (old, new.binary), (new, new.binary)), "-b", new.binary
    )
    assert (
        both.data
        == shop.convert(recording_of(shop, attr, (new, new.binary)), "-b", new.binary).data
    )
    assert "left out the samples of another build" in both.said


@BOTH_KINDS
def test_a_renamed_binary_is_found(shop, attr):
    ours, theirs = shop.recorded(NO_ID), shop.recorded(NO_ID, sources=REORDERED)
    renamed = recording_of(shop, attr, (ours, "/opt/server"), (theirs, "/opt/client"))
    named = recording_of(shop, attr, (ours, ours.binary))
    assert (
        shop.convert(renamed, "-b", ours.binary).data == shop.convert(named, "-b", ours.binary).data
    )


@pytest.mark.parametrize("pmu", ["brbe", "spe"])
def test_an_aarch64_rebuild_is_refused_by_its_branches(shop, pmu):
    binary = build(shop.folder / "app", NO_ID, cc="aarch64")
    recording = simulate(binary, "--pmu", pmu)
    build(binary, NO_ID, cc="aarch64", sources=REORDERED)
    assert "is not the build that was recorded" in shop.refusal(recording, "-b", binary)


def test_aarch64_timer_samples_go_by_the_inode(shop):
    """Every address is an instruction's there, so samples cannot tell two builds apart."""
    binary = build(shop.folder / "app", NO_ID, cc="aarch64")
    status = binary.stat()

    def recorded_on(device):
        writer = pd.Writer(architecture="aarch64")
        map_binary(writer, binary, with_id=False, inode=(status.st_ino, 0))
        numbers = pd.pack("<", "II", os.major(device), os.minor(device))
        writer.records[0] = writer.records[0][:40] + numbers + writer.records[0][48:]
        start = address_of(binary, "sort_many")
        for number in range(200):
            writer.sample(1, start + number % 20 * 4)
        return shop.save(writer.image().file())

    here, elsewhere = recorded_on(status.st_dev), recorded_on(os.makedev(999, 9))
    shutil.copy(binary, shop.folder / "copy")
    for given in (binary, shop.folder / "copy"):
        assert "by name and size alone" not in shop.convert(here, "-b", given).said
    assert "by name and size alone" in shop.convert(elsewhere, "-b", binary).said
    build(shop.folder / "new", NO_ID, cc="aarch64", sources=REORDERED).replace(binary)
    assert "is not the build that was recorded" in shop.refusal(here, "-b", binary)


@pytest.fixture
def with_library(shop):
    library = build(shop.folder / "libsort.so", "-shared", "-fPIC", sources=["sorting.c"])
    binary = build(shop.folder / "app", library, sources=["main.c", "machine.c"])
    return Recorded(binary, simulate(binary)), library


def test_a_program_and_its_library(shop, with_library):
    program, library = with_library
    alone = [shop.convert(program.recording, "-b", each) for each in (program.binary, library)]
    assert ["sort_many" in each.names for each in alone] == [False, True]
    both = shop.profile(program, "-b", library, "-b", library)
    assert both.measured.names == alone[0].measured.names | alone[1].measured.names
    assert both.entries("step") == pytest.approx(124_000, rel=0.05)

    for recording in (program.recording, shop.save(without_build_ids(program.recording).file())):
        folder = shop.new_path("")
        assert command("system", "--all", recording, "-o", f"{folder}/")[0] == 0
        assert (folder / "app.afdo").read_bytes() == alone[0].path.read_bytes()
        assert (folder / "libsort.so.afdo").read_bytes() == alone[1].path.read_bytes()


def test_a_library_loaded_with_dlopen(shop):
    library = build(shop.folder / "plugin.so", "-shared", "-fPIC", sources=["sorting.c"])
    (shop.folder / "host.c").write_text(
        "#include <dlfcn.h>\nint main(int argc, char **argv) {"
        '((unsigned (*)(unsigned))dlsym(dlopen(argv[1], RTLD_NOW), "sort_many"))(1000); }'
    )
    host = build(shop.folder / "host", "-ldl", sources=[shop.folder / "host.c"])
    profile = shop.convert(simulate(host, arguments=[library]), "-b", library)
    assert profile.entries("step") == pytest.approx(24_000, rel=0.1)


def test_system_lists_the_binaries_and_leaves_out_what_it_cannot_convert(shop, with_library):
    program, library = with_library
    status, table, _ = command("system", program.recording)
    rows = {line.split()[-1]: line.split()[2] for line in table.splitlines()[1:]}
    assert (status, rows[str(library)]) == (0, ElfFile(library).build_id.hex()[:12])

    build(library, "-shared", "-fPIC", "-O1", sources=["sorting.c"])
    rest = shop.convert(program.recording, "--all", verb="system")
    assert f"left out: {library} is not the build" in rest.said
    assert "sort_many" not in rest.names


def test_all_goes_on_without_a_binary_whose_dwo_files_are_gone(shop):
    library = build(
        shop.folder / "libsort.so", "-shared", "-fPIC", "-gsplit-dwarf", sources=["sorting.c"]
    )
    binary = build(shop.folder / "app", library, sources=["main.c", "machine.c"])
    next(shop.folder.glob("*.dwo")).unlink()
    rest = shop.convert(simulate(binary), "--all", verb="system")
    assert "interpret" in rest.names
    assert ".dwo is missing" in rest.said


def test_a_folder_has_a_profile_for_each_namesake_with_enough_samples(shop):
    builds = shop.recorded(), shop.recorded("-O3"), shop.recorded("-Os")
    writer = pd.Writer(pd.LBR)
    for pid, (each, samples) in enumerate(zip(builds, (300, 300, 3), strict=True), 1):
        map_binary(writer, each.binary, pid)
        add_stacks(writer, stacks_of(each)[:samples], pid)
    recording, folder = shop.save(writer.image().file()), shop.folder / "profiles"
    status, _, said = command("system", recording, "--all", "-o", f"{folder}/")
    assert status == 0
    assert f"too few samples for a profile of its own: {builds[2].binary} (3)" in said
    assert [bool(read_profile(path).profile.functions) for path in folder.iterdir()] == [True, True]
    one = shop.convert(recording, "--all", "--pid", "2", verb="system")
    assert one.data == shop.convert(recording, "-b", builds[1].binary).data
