"""Bad input gets one message that names the cause, and leaves the output as it was."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.binary.builds import objcopy, patched, section_span
from tests.binary.damage import REPLACEMENTS, parsed_spans
from tests.end_to_end.workshop import (
    LOAD_ADDRESS,
    NO_ID,
    add_stacks,
    build,
    command,
    map_binary,
    simulate,
    stacks_of,
)
from tests.support import perfdata as pd
from tests.support.tools import OLD_PROFILE

GUEST_USER = 5


def test_a_binary_rebuilt_since_the_recording(shop):
    said = shop.refusal(shop.recorded().recording, "-b", shop.recorded("-O3").binary)
    assert "is not the build that was recorded" in said
    assert "its build id is" in said


@pytest.mark.parametrize("option", ["--strip-debug", "--strip-all"])
def test_no_debug_information(shop, option):
    objcopy(option, shop.recorded().binary, shop.folder / "app")
    said = shop.refusal(shop.recorded().recording, "-b", shop.folder / "app")
    assert "has no debug information" in said


@pytest.mark.parametrize("in_binary", [0, 5])
def test_samples_in_another_module(shop, in_binary):
    plain, writer = shop.recorded(), pd.Writer()
    map_binary(writer, plain.binary)
    add_stacks(writer, stacks_of(plain)[:in_binary])
    writer.mmap(1, 0x1000, 0x1000, "/opt/libbusy.so")
    writer.mmap(1, 0x4000, 0x1000, "//anon")
    for number in range(1000):
        writer.sample(1, 0x1000 if number % 4 else 0x4000)
    said = shop.refusal(shop.save(writer.image().file()), "-b", plain.binary)
    assert "in /opt/libbusy.so (75%), memory that is no known file (25%)" in said


def test_files_that_are_not_what_they_should_be(shop):
    plain, empty = shop.recorded(), shop.save(b"")
    idle = pd.Writer()
    map_binary(idle, plain.binary)
    unit = build(shop.folder / "main.o", "-c", sources=["main.c"])
    for_riscv = patched(plain.binary, shop.folder / "riscv", 18, bytes([243]))
    for recording, binary, cause in [
        (plain.binary, plain.recording, "swapped"),
        (plain.binary, plain.binary, "ELF"),
        (plain.recording, empty, "is not an ELF file"),
        (plain.recording, shop.folder, "is not a regular file"),
        (plain.recording, shop.folder / "absent", "No such file"),
        (shop.folder / "absent", plain.binary, "No such file"),
        (shop.folder, plain.binary, str(shop.folder)),
        (empty, plain.binary, "empty"),
        (shop.save(idle.image().file()), plain.binary, "has no samples"),
        (shop.folder / "not read yet", unit, "is an object file"),
        (shop.folder / "not read yet", for_riscv, "is for riscv"),
    ]:
        assert cause in shop.refusal(recording, "-b", binary)


def test_system_with_nothing_to_convert(shop):
    writer = pd.Writer()
    writer.mmap(1, 0x1000, 0x1000, "/absent/app")
    writer.sample(1, 0x1000)
    recording = shop.save(writer.image().file())
    said = shop.refusal(recording, "--all", verb="system")
    assert "/absent/app was sampled, but is not here" in said
    with pytest.raises(SystemExit, match="2"):
        command("system", recording, "-o", shop.folder / "out.afdo")


def test_damaged_files(shop):
    plain = shop.recorded()
    image = pd.Image.read(plain.recording)
    image.records.insert(100, bytes(8))
    assert "damaged" in shop.refusal(shop.save(image.file()), "-b", plain.binary)
    assert "damaged" in shop.refusal(
        plain.recording, "-b", shop.save(plain.binary.read_bytes()[:9000])
    )
    start = section_span(plain.binary, ".debug_abbrev").start
    scrambled = patched(plain.binary, shop.folder / "app", start, b"\xff" * 500)
    assert "damaged" in shop.refusal(plain.recording, "-b", scrambled)


def test_unwritable_outputs(shop):
    plain = shop.recorded()
    recording = shutil.copy(plain.recording, shop.folder / "perf.data")
    binary = shutil.copy(plain.binary, shop.folder / "app")
    (shop.folder / "loop").symlink_to("loop")
    for output, cause in [
        (shop.folder / "absent/out.afdo", "No such file"),
        (shop.folder / "loop", "symbolic links"),
        (shop.folder / ("x" * 300), "too long"),
        (f"{binary}/", "Not a directory"),
        ("/dev/full", "No space left"),
        (binary, "is not an AutoFDO profile"),
        (recording, "is not an AutoFDO profile"),
    ]:
        assert cause in shop.refusal(recording, "-b", binary, "-o", output)
    assert recording.read_bytes() == plain.recording.read_bytes()
    assert binary.read_bytes() == plain.binary.read_bytes()


@pytest.mark.parametrize("form", [pd.Image.file, pd.Image.pipe])
def test_a_recording_cut_short_gives_its_whole_records(shop, form):
    plain = shop.recorded()
    image = pd.Image.read(plain.recording)
    data, last = form(image), next(r for r in image.records[1000:] if image.kind(r) == 9)
    cut = shop.convert(shop.save(data[: data.index(last) + 20]), "-b", plain.binary)
    del image.records[image.records.index(last) :]
    assert cut.data == shop.convert(shop.save(form(image)), "-b", plain.binary).data
    assert "cut short" in cut.said


def test_few_samples_are_refused_unless_allowed(shop):
    plain, writer = shop.recorded(), pd.Writer()
    map_binary(writer, plain.binary)
    add_stacks(writer, stacks_of(plain)[:20])
    arguments = shop.save(writer.image().file()), "-b", plain.binary
    assert "at least 5 times as long" in shop.refusal(*arguments)
    assert shop.convert(*arguments, "--allow-thin").names


def test_samples_in_a_guest_are_reported(shop):
    plain, writer = shop.recorded(), pd.Writer(pd.LBR)
    map_binary(writer, plain.binary)
    for _ in range(700):
        writer.sample(1, LOAD_ADDRESS + 0x1100, misc=GUEST_USER)
    warning = "700 samples in virtual machines were left out"
    assert warning in shop.refusal(shop.save(writer.image().file()), "-b", plain.binary)
    add_stacks(writer, stacks_of(plain)[:100])
    assert warning in shop.convert(shop.save(writer.image().file()), "-b", plain.binary).said


def test_samples_in_code_without_debug_information_are_reported(shop):
    bare = build(shop.folder / "machine.o", "-c", "-g0", sources=["machine.c"])
    binary = build(shop.folder / "app", sources=["main.c", "sorting.c", bare])
    partial = shop.convert(simulate(binary), "-b", binary)
    assert "interpret" not in partial.names
    assert "which are in code without debug information, such as " in partial.said
    said = shop.refusal(simulate(binary, arguments=(0, 1000)), "-b", binary)
    assert "debug information" in said


def check_mutations(shop, victim, spans, arguments):
    whole, copy = victim.read_bytes(), shop.folder / "mutated" / victim.name
    copy.parent.mkdir()
    output = shop.folder / "out.afdo"
    offsets = st.sampled_from(spans).flatmap(lambda span: st.integers(span[0], span[-1]))

    @settings(max_examples=30)
    @given(st.lists(st.tuples(offsets, REPLACEMENTS), min_size=1, max_size=4))
    def check(patches):
        data = bytearray(whole)
        for offset, replacement in patches:
            data[offset : offset + len(replacement)] = replacement
        copy.unlink(missing_ok=True)  # an earlier mapping may still be alive
        copy.write_bytes(data)
        output.write_bytes(OLD_PROFILE)
        given_files = [copy if each == victim else each for each in arguments]
        status, _, said = command("offline", *given_files, "-o", output)
        if status:
            assert (status, said.count("\n"), output.read_bytes()) == (1, 1, OLD_PROFILE)
        else:
            assert command("show", output)[0] == 0

    check()


def short_recording(shop, recorded, attr):
    writer = pd.Writer(attr)
    map_binary(writer, recorded.binary, with_id=False)
    add_stacks(writer, stacks_of(recorded)[:: 15 if attr is pd.TIMER else 100])
    return shop.save(writer.image().file())


@pytest.mark.parametrize(("cc", "attr"), [("gcc", pd.LBR), ("gcc", pd.TIMER), ("aarch64", pd.LBR)])
def test_mutated_binaries(shop, cc, attr):
    recorded = shop.recorded(NO_ID, cc=cc)
    binary = recorded.binary
    spans = parsed_spans(binary) + [section_span(binary, name) for name in (".text", ".rodata")]
    check_mutations(shop, binary, spans, [short_recording(shop, recorded, attr), "-b", binary])


@pytest.mark.parametrize("kind", ["timer", "lbr", "spe"])
def test_mutated_recordings(shop, kind):
    if kind == "spe":
        binary = build(shop.folder / "app", cc="aarch64")
        recording = simulate(binary, "--pmu", "spe", arguments=(30, 30))
    else:
        recorded = shop.recorded()
        binary = recorded.binary
        recording = short_recording(shop, recorded, pd.TIMER if kind == "timer" else pd.LBR)
    size = recording.stat().st_size
    spans = [range(1000), range(size), range(size - 1000, size)]
    check_mutations(shop, recording, spans, [recording, "-b", binary])
