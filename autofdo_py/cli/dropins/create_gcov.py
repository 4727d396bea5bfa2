"""Convert a recording, with the flags of create_gcov.

A recording with few or no samples in the binary gives a valid profile, a warning and status 0,
since GCC's bootstrap relies on that.
"""

import argparse

import autofdo_py
from autofdo_py.cli import recordings, summary
from autofdo_py.cli.dropins import dump_gcov, flags
from autofdo_py.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--binary", default="data.binary", metavar="FILE",
        help="the profiled program (default: %(default)s)")  # fmt: skip
    add("--profile", default="perf.data", metavar="FILE",
        help="the recording (default: %(default)s)")  # fmt: skip
    add("--gcov", default="fbdata.afdo", metavar="FILE",
        help="the profile to write (default: %(default)s)")  # fmt: skip
    add("--profiler", choices=("perf", "perf_spe", "text"), default="perf",
        help="text reads lists of counted addresses; the other two are alike")  # fmt: skip
    flags.add_shared_arguments(parser, "that of the GCC that built the binary")


def execute(arguments: argparse.Namespace) -> int:
    from autofdo_py.pipeline import convert_or_warn
    from autofdo_py.samples.text_samples import read_text_samples

    if arguments.llc_misses:
        arguments.parser.error("--llc_misses is not supported")
    converter = autofdo_py.Converter([arguments.binary], allow_thin=True)
    autofdo_py.check_output(arguments.gcov)
    if arguments.profiler == "text":
        counts = read_text_samples(arguments.profile, arguments.binary, arguments.use_lbr)
    else:
        counts = autofdo_py.read_recordings([recordings.recording_source(arguments.profile)])
    outcome = convert_or_warn(
        converter, arguments.binary, counts, arguments.gcov, arguments.gcov_version
    )
    if outcome.conversion:
        summary.describe(outcome.conversion, outcome.written, bool(arguments.gcov_version))
    if outcome.warning:
        say(f"warning: {outcome.warning}".replace(" with -b", " with --binary"))
    if arguments.debug_dump:
        dump_gcov.dump(arguments.gcov, arguments.demangle_symbol_names)
    return 0
