"""Convert whole-machine recordings, or list the binaries in them."""

import argparse

import autofdo_py
from autofdo_py.cli import converting, recordings
from autofdo_py.cli.options import positive
from autofdo_py.cli.terminal import print_table, say
from autofdo_py.support.errors import AutofdoError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    recordings.add_recording_arguments(parser)
    converting.add_conversion_arguments(parser, "list the binaries by their share of samples")
    add = parser.add_argument
    add("--all", action="store_true", help="convert every binary that has debug information")
    add("--pid", action="append", default=[], type=positive,
        help="count only this process; may be repeated")  # fmt: skip
    add("--comm", action="append", default=[], metavar="NAME",
        help="count only processes of this name; may be repeated")  # fmt: skip


def execute(arguments: argparse.Namespace) -> int:
    if arguments.all and arguments.binary:
        arguments.parser.error("give either --all or -b")
    if arguments.all or arguments.binary:
        recordings.convert_recordings(arguments, include_system=True)
        return 0
    if converting.has_output(arguments):
        arguments.parser.error("-o needs -b or --all, to say what the profile is of")

    counts = recordings.read(arguments)
    samples = autofdo_py.module_samples(counts, arguments.event)
    if not samples:
        raise AutofdoError("the recording has no samples in any file; check --pid and --comm")
    rows = [
        (f"{n / samples.total():.1%}", f"{n:,}", (module.build_id or b"").hex()[:12], module.path)
        for module, n in sorted(samples.items(), key=lambda item: (-item[1], repr(item[0])))
    ]
    print_table(("share", "samples", "build id", "binary"), rows)
    for warning in counts.warnings:
        say(warning)
    say("no profile written; choose binaries with -b, or use --all")
    return 0
