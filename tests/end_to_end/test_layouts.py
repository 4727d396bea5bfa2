"""However a program is linked and loaded, its counts come out the same. Simulated recordings."""

import pytest

from tests.end_to_end.judges import source_profile
from tests.support.tools import pmusim, require_tool, run

STEPS = 200_000


def check_known_counts(recording, binary):
    functions = {f.name: body for f, body in source_profile(recording, binary).functions.items()}
    heads = [functions[name].head / STEPS for name in ("step", "often", "seldom", "inner_seldom")]
    assert heads == pytest.approx([1, 7 / 8, 1 / 8, 1 / 5], rel=0.1)
    (targets,) = functions["step"].targets.values()
    assert targets == pytest.approx({"usual": 0.9 * STEPS, "unusual": 0.1 * STEPS}, rel=0.1)


@pytest.fixture(params=["bfd", "lld"])
def linker(request):
    require_tool(f"ld.{request.param}")
    return f"-fuse-ld={request.param}"


@pytest.mark.parametrize("flags", ["-fPIE -pie", "-fno-pie -no-pie", "-static"])
def test_programs(compiled, tmp_path, linker, flags):
    binary = compiled("known.c", linker, *flags.split())
    check_known_counts(pmusim(tmp_path / "data", binary, options=("--period", 1009)), binary)


def test_shared_library(compiled, tmp_path, linker):
    library = compiled("known.c", linker, "-shared", "-fPIC", name="libknown.so")
    run(require_tool("gcc"), library, "-o", tmp_path / "app")  # main is in the library
    recording = pmusim(tmp_path / "data", tmp_path / "app", options=("--period", 1009))
    check_known_counts(recording, library)
