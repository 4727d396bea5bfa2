"""The commands of continuous profiling: `daemon` and `export`."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

import autofdo_py
from autofdo_py.cli import converting
from autofdo_py.cli.options import add_probe_arguments, add_rate_arguments, add_source_argument
from autofdo_py.cli.terminal import print_json, print_table, printable, say
from autofdo_py.support.quantities import format_time, parse_time

if TYPE_CHECKING:
    from autofdo_py import StoredBuild

_SETTINGS = (
    "store", "binaries", "cgroup", "window", "duty", "pmu", "event", "frequency", "period",
    "overhead", "probes", "max_age", "max_size", "metrics",
)  # fmt: skip
_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3}


def add_daemon_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", metavar="FOLDER", help="where to keep the samples; it is made if it is new")
    add("--config", metavar="FILE", help="a TOML file of these settings")
    add("-b", "--binary", action="append", dest="binaries", metavar="BINARY",
        help="keep only the samples in this path, file name or pattern; may be repeated "
        "(default: every binary)")  # fmt: skip
    add("--cgroup", metavar="FOLDER", help="sample only this cgroup and those below it")
    add("--window", metavar="SECONDS", help="how long to sample at a time (default: 10)")
    add("--duty", type=float, metavar="SHARE",
        help="the share of the time to sample; 1 leaves no pauses (default: 0.1)")  # fmt: skip
    add_source_argument(parser)
    parser.set_defaults(pmu=None)
    add("--event", metavar="NAME", help="what triggers a sample (default: what suits --pmu)")
    add_rate_arguments(parser)
    add_probe_arguments(parser, "a tenth of --duty, so 1%% over all the time", str)
    add("--max-age", metavar="AGE", help="delete windows older than this (default: 14d)")
    add("--max-size", metavar="SIZE", help="delete the oldest windows past this (default: 1G)")
    add("--metrics", metavar="[ADDRESS:]PORT",
        help="serve Prometheus metrics, by default on 127.0.0.1 only (default: off)")  # fmt: skip
    add("-v", "--verbose", action="store_true", help="log every window")


def daemon(arguments: argparse.Namespace) -> int:
    """Sample this machine continuously into a store, for `export` to make profiles from.

    It runs until SIGTERM or Ctrl-C, and reads --config again on SIGHUP. Options override that file.
    """
    given = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    _log_to_stderr(arguments.verbose)
    autofdo_py.run_daemon(lambda: autofdo_py.load_config(arguments.config, given))
    return 0


def _log_to_stderr(verbose: bool) -> None:
    import logging

    status = os.fstat(sys.stderr.fileno())
    is_journal = os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"

    class OneLine(logging.Formatter):
        """The journal adds the time itself, and takes a priority from the start of each line."""

        def format(self, record: logging.LogRecord) -> str:
            text = printable(super().format(record))
            if is_journal:
                return f"<{_SYSLOG_PRIORITIES[record.levelname]}>{text}"
            return f"{self.formatTime(record, '%Y-%m-%dT%H:%M:%S')} autofdo-py: {text}"

    handler = logging.StreamHandler()
    handler.setFormatter(OneLine())
    logger = logging.getLogger("autofdo_py.daemon")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def _time(text: str) -> float:
    try:
        return parse_time(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--store", action="append", required=True, metavar="FOLDER",
        help="a daemon's store, or a copy of one; may be repeated")  # fmt: skip
    add("--since", type=_time, metavar="TIME",
        help="an age such as 7d, or a time such as 2026-03-01T14:00 (default: all)")  # fmt: skip
    add("--until", type=_time, metavar="TIME", help="the end of the span (default: now)")
    converting.add_conversion_arguments(parser, "list the stored builds")
    add("--event", metavar="NAME", help="the stored event to use (default: the most telling)")
    add("--counts", metavar="FILE",
        help="write address counts for `offline` instead of a profile; needs no -b")  # fmt: skip
    add("--json", action="store_true", help="print the list as JSON")


def export(arguments: argparse.Namespace) -> int:
    """Make a profile from the daemon's store, or list what the store holds.

    Other builds of a named program are sought in --debug-dir and on debuginfod servers, and merged
    in.
    """
    from autofdo_py.support.output_files import is_folder

    names_output = converting.has_output(arguments)
    if names_output and not arguments.binary:
        arguments.parser.error("-o needs -b, to say what the profile is of")
    if arguments.json and (arguments.binary or arguments.counts):
        arguments.parser.error("--json is for the list, so it cannot go with -b or --counts")
    catalogue = autofdo_py.Catalogue(arguments.store, arguments.since, arguments.until)
    if arguments.counts:
        autofdo_py.check_counts_output(arguments.counts)
        counts = autofdo_py.stored_counts(catalogue, arguments.binary)
        autofdo_py.write_counts(counts, arguments.counts)
        samples = sum(each.samples for each in counts.modules.values())
        say(f"wrote {arguments.counts}: {samples:,} samples; convert it with autofdo-py offline")
    elif not arguments.binary:
        _list(catalogue.builds(), arguments.json)
    if arguments.binary and (names_output or not arguments.counts):
        converting.check_output(arguments)
        export = autofdo_py.export_profiles(
            catalogue,
            arguments.binary,
            debug_dirs=arguments.debug_dir,
            event=arguments.event,
            allow_thin=arguments.allow_thin,
            branches=arguments.branches,
            combined=not is_folder(arguments.output),
            jobs=arguments.jobs,
        )
        converting.finish(arguments, export.conversion)
    return 0


def _list(builds: list["StoredBuild"], as_json: bool) -> None:
    from autofdo_py.binary.identity import short_id

    if as_json:
        print_json([_as_json(build) for build in builds])
        return
    total = max(sum(build.samples for build in builds), 1)
    rows = [
        (f"{b.samples / total:.1%}", f"{b.samples:,}", short_id(b.identity),
         format_time(b.first), format_time(b.last), b.path)
        for b in builds
    ]  # fmt: skip
    print_table(("share", "samples", "build id", "first", "last", "binary"), rows)
    say("no profile written; choose binaries with -b")


def _as_json(build: "StoredBuild") -> dict[str, object]:
    return {
        "id": build.identity.hex(),
        "samples": build.samples,
        "first": build.first,
        "last": build.last,
        "paths": sorted(build.samples_by_path),
    }
