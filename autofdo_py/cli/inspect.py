"""Say what a perf recording holds."""

import argparse

import autofdo_py
from autofdo_py.cli.recordings import recording_source
from autofdo_py.cli.terminal import print_json, print_line, print_table, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "recording", metavar="PERF_DATA", help="a recording, or - for standard input"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with build ids")


def execute(arguments: argparse.Namespace) -> int:
    from dataclasses import asdict

    summary = autofdo_py.inspect_recording(recording_source(arguments.recording))
    fields = asdict(summary)
    sums = {key: hex(value) for key, value in fields.items() if key.endswith("_sum")}
    for warning in summary.warnings:
        say(warning)
    if arguments.json:
        print_json(fields | sums)  # as text, since many JSON readers lose digits past 2^53
        return 0
    totals = {key: n for key, n in fields.items() if isinstance(n, int) and key not in sums}
    print_table(("count", "of"), [(f"{n:,}", key.replace("_", " ")) for key, n in totals.items()])
    print_line()
    print_table(
        ("samples", "rate", "event"),
        [
            (
                f"{e.samples:,}",
                f"{e.frequency:,} Hz" if e.frequency else f"1 in {e.period or 1:,}",
                e.name,
            )
            for e in summary.events
        ],
    )
    return 0
