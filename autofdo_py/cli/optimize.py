"""The `optimize` command."""

import argparse
import sys
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli.converting import flags_command
from autofdo_py.cli.options import add_probe_arguments, add_source_argument, positive, probe_options
from autofdo_py.cli.terminal import print_json, print_line, print_table, printable, say
from autofdo_py.optimize import DEFAULT_SAMPLES, DEFAULT_TIME_LIMIT, TRAINING_OVERHEAD

if TYPE_CHECKING:
    from autofdo_py.optimize.procedure import Optimization
    from autofdo_py.optimize.runs import Comparison


def add_optimize_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--build", required=True, metavar="COMMAND",
        help="compiles everything afresh with $CFLAGS or $CXXFLAGS, such as 'make -B'")  # fmt: skip
    add("--run", metavar="COMMAND", help="runs the program on typical work")
    add("--benchmark", metavar="COMMAND", help="the command to time (default: that of --run)")
    add("-b", "--binary", action="append", required=True,
        help="a program or library that the build makes; may be repeated")  # fmt: skip
    which = parser.add_mutually_exclusive_group().add_argument
    which("-o", "--output", default="fbdata.afdo", metavar="FILE",
          help="the profile to write (default: %(default)s)")  # fmt: skip
    which("--profile", metavar="FILE",
          help="measure this profile, as from attach or export, and make none")  # fmt: skip
    add_source_argument(parser)
    add_probe_arguments(parser, f"{TRAINING_OVERHEAD:.0%}% while profiling")
    add("--samples", type=positive, default=DEFAULT_SAMPLES, metavar="N",
        help="repeat --run until there are so many samples (default: %(default)s)")  # fmt: skip
    add("--time-limit", type=positive, default=DEFAULT_TIME_LIMIT, metavar="SECONDS",
        help="or until this time has passed (default: %(default)s)")  # fmt: skip
    add("--rounds", type=positive, metavar="N",
        help="timed runs of each build (default: 5 to 100, to take about 15 s)")  # fmt: skip
    add("--json", action="store_true", help="print the result as JSON")


def optimize(arguments: argparse.Namespace) -> int:
    """Build a program, profile it, rebuild it with the profile and measure the speed-up.

    It tries both -fauto-profile and -fprofile-use, and keeps the fastest build.
    The commands are run by /bin/sh, and their output is shown only if they fail.
    """
    run = arguments.run or (arguments.profile and arguments.benchmark)
    if not run:
        arguments.parser.error("give --run, or --profile and --benchmark")
    try:
        result = autofdo_py.optimize_program(
            arguments.build,
            run,
            arguments.binary,
            benchmark=arguments.benchmark,
            profile=arguments.profile,
            output=arguments.output,
            source=arguments.pmu,
            samples=arguments.samples,
            time_limit=arguments.time_limit,
            rounds=arguments.rounds,
            announce=say,
            **probe_options(arguments),
        )
    except autofdo_py.CommandFailedError as error:
        for line in error.output:
            print("  |", printable(line.expandtabs()), file=sys.stderr)
        raise
    if conversion := result.conversion:
        samples = sum(binary.samples for binary in conversion.binaries)
        say(f"wrote {result.profile.path} from {samples:,} {conversion.event.name} samples")
    if arguments.json:
        print_json(_as_json(result))
        return 0
    rows = [_row(result.elapsed, "elapsed"), _row(result.cpu, "CPU")]
    print_table(("baseline", "optimised", "speed-up", "95% interval", "time"), rows)
    print_line(_flags(result))
    print_line(_route(result))
    print_line(_verdict(result))
    return 0


def _as_json(result: "Optimization") -> dict[str, object]:
    def times(each: "Comparison") -> dict[str, object]:
        seconds = {"baseline_seconds": each.baseline, "optimized_seconds": each.optimized}
        return {"speed_up": each.speed_up.change, "interval": each.interval, **seconds}

    return {
        "verdict": "faster" if result.is_faster else "slower" if result.is_slower else "unclear",
        "in_place": "baseline" if result.is_slower else result.via,
        "via": result.via,
        "profile": str(result.profile.path),
        "gcc": result.profile.built_by,
        "elapsed": times(result.elapsed),
        "cpu": times(result.cpu),
        "routes": {via: times(each) for via, each in result.routes.items()},
        "flags": result.flags,
    }


def _flags(result: "Optimization") -> str:
    if not (flags := result.flags["baseline"]):
        return "GCC did not record the flags of the baseline."
    return f"The baseline was compiled with {' '.join(flags)}."


def _row(times: "Comparison", name: str) -> tuple[str, ...]:
    from statistics import geometric_mean

    seconds = (f"{geometric_mean(each):.3f} s" for each in (times.baseline, times.optimized))
    return *seconds, f"{times.speed_up.change:+.1%}", _interval(times), name


def _interval(times: "Comparison") -> str:
    low, high = times.interval
    return f"{low:+.1%} to {high:+.1%}"


def _route(result: "Optimization") -> str:
    text = f"These times are those of the {result.via} route"
    for via, times in result.routes.items():
        if via != result.via:
            text += f"; the {via} route gave {times.speed_up.change:+.1%} ({_interval(times)})"
    if result.is_slower:
        return f"{text}."
    command = flags_command(result.profile.path, "--via", result.via)
    return f"{text}. To build this way, add {command} to the flags."


def _verdict(result: "Optimization") -> str:
    change, rounds = result.elapsed.speed_up.change, len(result.elapsed.baseline)
    if result.is_faster:
        return f"{change:.1%} faster over {rounds} rounds. The optimised build is in place."
    if result.is_slower:
        return f"Not faster: {-change:.1%} slower over {rounds} rounds. The baseline is in place."
    return (
        f"Not measurably faster over {rounds} rounds; more --rounds would narrow the interval. "
        "The optimised build is in place."
    )
