"""Time `memprof import` beside llvm-profdata: `python -m benchmarks.memprof_import [WALKS...]`.

A generated program takes random walks through its functions and allocates at the end of each, so
there are about as many contexts as walks. Needs clang 19 with its runtime libraries.
"""

import argparse
import compileall
import os
import random
import tempfile
from pathlib import Path

from benchmarks.speed.measuring import Command, measure, resident_size
from tests.memprof.luajit_streams import LINE, Stream
from tests.memprof.programs import INSTRUMENTED, clang
from tests.support.tools import AUTOFDO, ROOT, require_tool, run

LAYERS, WIDTH, BRANCHES = 16, 60, 4
LUA_EVENTS = 2_000_000
RUNS = 3


def program_source() -> str:
    """Layers of functions, each of which calls into the next, directly or through inlined code."""
    chance = random.Random(0)
    lines = ["#include <cstdlib>", "char *volatile kept;"]
    for layer in range(LAYERS):
        for index in range(WIDTH):
            calls = [
                f"f{layer - 1}_{chance.randrange(WIDTH)}();"
                if layer
                else f"delete[] (kept = new char[{chance.randrange(8, 500)}]);"
                for _ in range(BRANCHES)
            ]
            lines.append(f"static inline void g{layer}_{index}() {{ {calls[0]} kept = 0; }}")
            lines.append(f"__attribute__((noinline)) void f{layer}_{index}() {{")
            lines.append(f"switch (rand() % {BRANCHES}) {{")
            for case, call in enumerate([f"g{layer}_{index}();", *calls[1:]]):
                lines.append(f"case {case}: {call} break;")
            lines.append("} }")
    walk = f"f{LAYERS - 1}_0();"
    lines.append(f"int main(int, char **v) {{ for (int n = atoi(v[1]); n; n--) {walk} }}")
    return "\n".join(lines)


def report(title: str, folder: Path, *words: object) -> None:
    runs = [measure(Command(words), folder, resident_size) for _ in range(RUNS)]
    cpu, peak = min(each.cpu_seconds for each in runs), max(each.peak_bytes for each in runs)
    print(f"  {title:42} {cpu:6.2f} s of CPU {peak / 1e6:6.0f} MB", flush=True)


def compare_raw(folder: Path, walks: int) -> None:
    run("./app", walks, cwd=folder, env=os.environ | {"MEMPROF_OPTIONS": f"log_path={walks}"})
    [raw] = folder.glob(f"{walks}.*")
    print(f"{walks:,} walks, {raw.stat().st_size / 1e6:.1f} MB raw")
    merge = require_tool("llvm-profdata-19"), "merge", raw, "--profiled-binary=app", "-o", "indexed"
    report("llvm-profdata-19 merge", folder, *merge)
    report("the same, version 3 with all fields", folder, *merge, "--memprof-version=3",
           "--memprof-full-schema")  # fmt: skip
    memprof = *AUTOFDO, "memprof"
    report("memprof import", folder, *memprof, "import", raw, "-b", "app", "-o", "out.afdo")
    report("memprof import, of the indexed", folder, *memprof, "import", "indexed", "-o", "2.afdo")
    report("memprof export", folder, *memprof, "export", "out.afdo", "-o", "exported")


def time_luajit(folder: Path) -> None:
    stream = Stream(3).prototype(0x7F0000001000, "@app.lua").start()
    for index in range(LUA_EVENTS // 2):
        block, line = 0x7F0000100000 + 64 * (index % 50_000), (LINE, 0x7F0000001000, index % 500)
        stream.alloc(line, block, 56).free(line, block, 56)
    (folder / "lua.bin").write_bytes(data := stream.end())
    print(f"{LUA_EVENTS:,} made-up LuaJIT events, {len(data) / 1e6:.1f} MB")
    report("memprof import", folder, *AUTOFDO, "memprof", "import", "lua.bin", "-o", "lua.afdo")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("walks", type=int, nargs="*", default=[100, 100_000, 500_000])
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "autofdo_py", quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "app.cc").write_text(program_source())
        run(clang(), "-O2", "-g", *INSTRUMENTED, "app.cc", "-o", "app", cwd=folder)
        for walks in arguments.walks:
            compare_raw(folder, walks)
        time_luajit(folder)


if __name__ == "__main__":
    main()
