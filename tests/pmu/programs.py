"""A program to record with the simulated Arm PMUs."""

from tests.support.tools import require_tool, run

_SOURCE = """
#include <stdlib.h>
static int compare(const void *a, const void *b) { return *(int *)a - *(int *)b; }
int main(void) {
    static int values[10000];
    for (int i = 0; i < 10000; i++)
        values[i] = rand();
    qsort(values, 10000, sizeof *values, compare);
}
"""


def sorting_program(folder):
    """Build, for AArch64, a program with loads, stores and every kind of branch."""
    compiler = require_tool("aarch64-linux-gnu-gcc")
    (folder / "sort.c").write_text(_SOURCE)
    run(compiler, "-O2", "-g", "-static", folder / "sort.c", "-o", folder / "sort")
    return folder / "sort"
