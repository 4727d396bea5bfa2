"""Code that did not run from where the binary has it: shifted, copied, in a memfd or a chroot."""

import shutil
import subprocess
import sys

import pytest

from autofdo_py import read_profile, read_recordings, write_counts
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import ElfFile
from tests.daemon.test_export import store_of
from tests.end_to_end.test_inputs_matching import BOTH_KINDS, REORDERED, installed, recording_of
from tests.end_to_end.workshop import (
    LOAD_ADDRESS,
    NO_ID,
    PROGRAM,
    add_stacks,
    address_of,
    build,
    map_binary,
    simulate,
    stacks_of,
    without_build_ids,
)
from tests.support import perfdata as pd
from tests.support.tools import autofdo, require_tool, run

HUGE_TEXT = (*PROGRAM, "huge_text.c")
FROM_MEMFD = (
    "import os, sys; fd = os.memfd_create('job'); os.write(fd, open(sys.argv[1], 'rb').read());"
    "os.execve(fd, sys.argv[1:], {})"
)


def patched(binary, path):
    """A copy with a run path that is too long for the room before the code."""
    path.parent.mkdir(exist_ok=True)
    shutil.copy(binary, path)
    run(require_tool("patchelf"), "--set-rpath", "/" + "x" * 200, path)
    assert ElfFile(path).code_segments != ElfFile(binary).code_segments
    return path


def written(shop, writer):
    return shop.save(writer.image().file())


def expected(shop, attr, recorded):
    """The profile of the same samples in the ordinary mapping."""
    recording = recording_of(shop, attr, (recorded, recorded.binary))
    return shop.convert(recording, "-b", recorded.binary).data


@pytest.mark.parametrize(
    "options",
    [{}, {"flags": ["-Wl,-z,noseparate-code"]}, {"cc": "aarch64"}],
    ids=["x86-64", "one segment", "aarch64"],
)
def test_a_file_that_patchelf_shifted_is_translated_both_ways(shop, options):
    flags, cc = options.get("flags", ()), options.get("cc", "gcc")
    original = build(shop.folder / "built/app", "-no-pie", *flags, cc=cc)
    shipped = patched(original, shop.folder / "shipped/app")
    for ran, other in ((shipped, original), (original, shipped)):
        recording = simulate(ran, *(["--pmu", "brbe"] if cc == "aarch64" else []))
        right = shop.convert(recording, "-b", ran)
        assert right.entries("step") == pytest.approx(124_000, rel=0.05)
        assert shop.convert(recording, "-b", other).data == right.data
        unidentified = shop.save(without_build_ids(recording).file())
        assert shop.convert(unidentified, "-b", other).data == right.data


@BOTH_KINDS
def test_shifted_and_unshifted_files_are_added_up(shop, attr):
    recorded = shop.recorded()
    elf = ElfFile(recorded.binary)
    ((offset, address, size),) = elf.code_segments

    def recording(*runs):
        writer = pd.Writer(attr)
        for pid, (path, shift) in enumerate(runs, 1):
            extent = LOAD_ADDRESS + address, size + -size % 4096
            writer.mmap(pid, *extent, path, offset + shift, build_id=elf.build_id)
            add_stacks(writer, stacks_of(recorded), pid)
        return written(shop, writer), "-b", recorded.binary

    plain = shop.convert(*recording(("/a/app", 0), ("/b/app", 0)))
    assert shop.convert(*recording(("/a/app", 0), ("/b/app", 0x2000))).data == plain.data
    assert "rewritten after linking" in shop.refusal(*recording(("/app", 0), ("/app", 0x2000)))


def test_aarch64_timer_samples_are_shifted_by_the_layout_alone(shop):
    original = build(shop.folder / "app", "-no-pie", cc="aarch64")
    shipped = patched(original, shop.folder / "shipped/app")
    writer = pd.Writer(architecture="aarch64")
    map_binary(writer, shipped)
    start = address_of(original, "sort_many")
    for number in range(200):
        writer.sample(1, start + number % 20 * 4)
    profiles = [shop.convert(written(shop, writer), "-b", each) for each in (original, shipped)]
    assert profiles[0].data == profiles[1].data


@BOTH_KINDS
def test_an_equal_build_id_does_not_excuse_other_code(shop, attr):
    same_id = "-Wl,--build-id=0x" + "ab" * 20
    ours, theirs = shop.recorded(same_id), shop.recorded(same_id, sources=REORDERED)
    writer = pd.Writer(attr)
    map_binary(writer, theirs.binary)
    add_stacks(writer, stacks_of(theirs))
    said = shop.refusal(written(shop, writer), "-b", ours.binary)
    assert "the samples do not match its instructions" in said


def test_checking_the_fit_decodes_nothing_twice(shop, monkeypatch):
    recorded, decoded = shop.recorded(), []
    decode = Disassembler._decode_share

    def watched(self, functions):
        decoded.extend(functions.tolist())
        return decode(self, functions)

    monkeypatch.setattr(Disassembler, "_decode_share", watched)
    shop.profile(recorded)
    assert len(decoded) == len(set(decoded)) > 0


def copied(shop, attr, mapped, ran, *, skipped=0, **options):
    """A recording in which anonymous memory replaces the code, but for its first bytes."""
    writer = pd.Writer(attr)
    map_binary(writer, mapped.binary, **options)
    start = LOAD_ADDRESS + ElfFile(mapped.binary).code_segments[0].address + skipped
    writer.mmap(1, start, 2 << 20, "//anon", start)
    add_stacks(writer, stacks_of(ran))
    return written(shop, writer)


@BOTH_KINDS
@pytest.mark.parametrize("flags", [(), (NO_ID,)])
def test_code_on_anonymous_pages_gives_the_same_profile(shop, attr, flags):
    recorded = shop.recorded(*flags)
    recording = copied(shop, attr, recorded, recorded)
    write_counts(read_recordings([recording]), counts := shop.new_path(".counts"))
    for source in (recording, counts):
        assert shop.convert(source, "-b", recorded.binary).data == expected(shop, attr, recorded)
    assert shop.convert(recording, "--all", verb="system").data == expected(shop, attr, recorded)


def test_calls_between_the_copy_and_the_file_keep_their_targets(shop):
    recorded = shop.recorded()
    start = LOAD_ADDRESS + ElfFile(recorded.binary).code_segments[0].address
    skipped = address_of(recorded.binary, "interpret") - start
    recording = copied(shop, pd.LBR, recorded, recorded, skipped=skipped)
    assert len(read_recordings([recording]).modules) == 2
    assert shop.convert(recording, "-b", recorded.binary).data == expected(shop, pd.LBR, recorded)


@BOTH_KINDS
def test_other_code_in_the_place_of_a_binary_is_not_taken(shop, attr):
    ours, jit = shop.recorded(), shop.recorded(sources=REORDERED)
    recording = copied(shop, attr, ours, jit)
    write_counts(read_recordings([recording]), counts := shop.new_path(".counts"))
    for source in (recording, counts):
        assert "do not prove it a copy" in shop.refusal(source, "-b", ours.binary)
    assert "do not prove it a copy" in shop.refusal(recording, "--all", verb="system")

    program = shop.recorded("-O3")
    server = installed(program, shop.folder / "server")
    beside = recording_of(shop, attr, (program, server))
    both = shop.convert(recording, beside, "-b", ours.binary, "-b", server)
    assert both.data == expected(shop, attr, program)


def test_a_copy_of_unknown_origin_gets_its_remedy(shop):
    recorded, writer = shop.recorded(), pd.Writer()
    writer.mmap(1, LOAD_ADDRESS, 2 << 20, "//anon")
    add_stacks(writer, stacks_of(recorded))
    assert "record it from its start" in shop.refusal(written(shop, writer), "-b", recorded.binary)


def test_perf_records_a_program_that_moves_its_code(shop):
    binary = build(shop.folder / "app", sources=HUGE_TEXT)
    assert "step" in shop.convert(shop.perf(binary, 30_000, 30_000), "-b", binary).measured.names


def sampled_names(shop, verb, *arguments):
    output = shop.new_path(".afdo")
    autofdo(verb, "--pmu", "timer", "--frequency", 10_000, "-o", output, *arguments)
    functions = read_profile(output).measured.functions
    return {function.name for function, body in functions.items() if body.head}


@pytest.mark.usefixtures("live_sampling")
def test_run_samples_moved_code_and_a_memfd(shop):
    binary = build(shop.folder / "app", sources=HUGE_TEXT)
    command = binary, 30_000, 30_000
    assert "step" in sampled_names(shop, "run", "--", *command)
    launcher = sys.executable, "-c", FROM_MEMFD
    assert "step" in sampled_names(shop, "run", "-b", binary, "--", *launcher, *command)


@pytest.mark.usefixtures("live_sampling")
@pytest.mark.parametrize(
    "launcher", [(), (sys.executable, "-c", FROM_MEMFD)], ids=["file", "memfd"]
)
def test_attach_finds_code_that_was_moved_before(shop, launcher):
    binary = build(shop.folder / "app", sources=HUGE_TEXT)
    command = [*launcher, binary, "2000000000", "2000000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"moved\n"
            assert "step" in sampled_names(shop, "attach", process.pid, "-d", 0.5, "--allow-thin")
        finally:
            process.kill()


@BOTH_KINDS
def test_a_memfd_is_found_by_its_addresses(shop, attr):
    ours, theirs = shop.recorded(), shop.recorded(sources=REORDERED)
    memfds = (ours, "/memfd:job (deleted)"), (theirs, "/memfd:other (deleted)")
    found = shop.convert(recording_of(shop, attr, *memfds), "-b", ours.binary)
    assert found.data == expected(shop, attr, ours)
    assert "--buildid-mmap" in shop.refusal(recording_of(shop, attr, memfds[1]), "-b", ours.binary)

    file = ours, ours.binary
    both = shop.convert(recording_of(shop, attr, file, memfds[0]), "-b", ours.binary)
    assert both.data == shop.convert(recording_of(shop, attr, file, file), "-b", ours.binary).data


def in_chroot(shop, attr, jailed, on_host):
    """The binary in a chroot, the host's at the same path, and a recording with the latter's id."""
    installed(on_host, host := shop.folder / "bin/app")
    inside = shop.folder / "jail" / host.relative_to("/")
    inside.parent.mkdir(parents=True)
    writer = pd.Writer(attr)
    map_binary(writer, installed(jailed, inside), path=host, with_id=False)
    writer.build_ids.append((str(host), ElfFile(host).build_id))
    add_stacks(writer, stacks_of(jailed))
    return inside, host, written(shop, writer)


@BOTH_KINDS
def test_a_program_in_a_chroot_is_told_from_the_hosts(shop, attr):
    jailed = shop.recorded()
    inside, host, recording = in_chroot(shop, attr, jailed, shop.recorded(sources=REORDERED))
    assert shop.convert(recording, "-b", inside).data == expected(shop, attr, jailed)
    assert "chroot" in shop.refusal(recording, "-b", host)
    assert "chroot" in shop.refusal(recording, "--all", verb="system")
    host.unlink()
    assert "--buildid-mmap" in shop.refusal(recording, "-b", inside)


def test_a_stripped_file_on_the_host_is_ruled_out_by_its_size(shop):
    jailed = shop.recorded()
    inside, _, recording = in_chroot(shop, pd.TIMER, jailed, shop.recorded("-static", "-s"))
    assert shop.convert(recording, "-b", inside).data == expected(shop, pd.TIMER, jailed)


def test_another_id_stands_while_the_listed_file_fits_too(shop):
    other_id = shop.recorded("-Wl,--build-id=0x" + "cd" * 20)
    inside, _, recording = in_chroot(shop, pd.LBR, shop.recorded(), other_id)
    assert "is not the build that was recorded" in shop.refusal(recording, "-b", inside)


def test_export_goes_on_without_a_build_whose_addresses_do_not_fit(shop):
    good, bad, ran = shop.recorded(), shop.recorded("-O3"), shop.recorded(sources=REORDERED)
    store, runs = shop.folder / "store", []
    for stored, sampled in ((good, good), (bad, ran)):
        runs.append((stored.binary, read_recordings([sampled.recording])))
    store_of(store, *runs)
    binaries = "-b", good.binary, "-b", bad.binary
    exported = shop.convert("--store", store, *binaries, verb="export")
    assert "step" in exported.measured.names
    assert "the samples do not match its instructions" in exported.said
