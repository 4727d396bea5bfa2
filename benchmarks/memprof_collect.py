"""Measure `run --memprof`: `python -m benchmarks.memprof_collect cost|accuracy|endurance`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.memprof.collecting import build, collect, dhat_errors, ledger_errors
from tests.support.tools import AUTOFDO, FIXTURES, require_tool, run

REPEATS = 7


def cost() -> None:
    """The CPU time of a program that only allocates and frees, as the program itself reads it."""
    churn = build("churn.cc")
    by_length = [("malloc", 10**exponent) for exponent in (8, 7, 6)]
    for kind, pairs in [*by_length, ("new", 10**8), ("large", 10**7)]:
        plain, profiled = [], []
        for _ in range(REPEATS):
            plain.append(float(run(churn, kind, pairs).stdout))
            profiled.append(float(collect(churn, kind, pairs)[1]))
        before, after = statistics.median(plain), statistics.median(profiled)
        print(f"{pairs:,} {kind}: {before:.3f} s, then {after:.3f} s; {after / before:.2f} times")


def accuracy() -> None:
    """The error in bytes of the contexts that have 5% of them."""
    for arguments in [(20_000,), (10**6,), (2 * 10**7,), (10**6, 500)]:
        errors = []
        for _ in range(REPEATS):
            collected, printed = collect(build("ledger.c"), *arguments)
            errors += [size for _, size in ledger_errors(collected.memory, printed).values()]
        print(f"ledger {arguments}: {max(map(abs, errors)):.1%} from its own count")
    with tempfile.TemporaryDirectory() as folder:
        log, tally = Path(folder, "log.json"), Path(folder, "tally")
        log.write_text(run(sys.executable, FIXTURES / "demo/logs.py", "requests", 50_000).stdout)
        flags = "-O2", "-g", "-fno-optimize-sibling-calls"
        run(require_tool("gcc"), *flags, *FIXTURES.glob("demo/*.c"), "-o", tally)
        python = sys.executable, "-m", "ast", argparse.__file__
        for command in [(tally, log, "path", "seconds"), python]:
            for names, error in dhat_errors(collect(*command)[0].memory, *command).items():
                print(f"{Path(command[0]).name}: {error:+.2%} from DHAT in {' < '.join(names)}")


def endurance(seconds: int = 600) -> None:
    """The profiler's memory and files, beside one busy process and a stream of short ones."""
    script = f"""
        timeout {seconds} {build("churn.cc")} malloc {10**12} &
        timeout {seconds} sh -c 'while {build("ledger.c")} 20000 4; do sleep 0.05; done'
        wait"""
    with tempfile.TemporaryDirectory() as folder:
        command = "env", f"TMPDIR={folder}", *AUTOFDO, "run", "--memprof", "--", "sh", "-c", script
        profiler = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        for elapsed in range(seconds // 10, seconds, seconds // 10):
            time.sleep(seconds // 10)
            peak = Path(f"/proc/{profiler.pid}/status").read_text().split("VmHWM:")[1].split()[0]
            print(
                f"{elapsed} s: {profiler.memory_info().rss >> 20} MiB, at most {int(peak) >> 10}; "
                f"{sum(path.stat().st_size for path in Path(folder).rglob('*')):,} bytes of files; "
                f"{sum(profiler.cpu_times()[:2]):.1f} s of CPU",
                flush=True,
            )
        profiler.wait()


if __name__ == "__main__":
    measures = {each.__name__: each for each in (cost, accuracy, endurance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()
