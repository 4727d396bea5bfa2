"""Sample this machine continuously into a store, for `export` to make profiles from.

It runs until SIGTERM or Ctrl-C, and reads --config again on SIGHUP. Options override that file.
"""

import argparse
import os
import sys

import autofdo_py
from autofdo_py.cli.options import add_rate_arguments, add_source_argument
from autofdo_py.cli.terminal import printable

_SETTINGS = (
    "store", "binaries", "cgroup", "window", "duty", "pmu", "event", "frequency", "period",
    "max_age", "max_size", "metrics",
)  # fmt: skip
_SYSLOG_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    add("--max-age", metavar="AGE", help="delete windows older than this (default: 14d)")
    add("--max-size", metavar="SIZE", help="delete the oldest windows past this (default: 1G)")
    add("--metrics", metavar="[ADDRESS:]PORT",
        help="serve Prometheus metrics, by default on 127.0.0.1 only (default: off)")  # fmt: skip
    add("-v", "--verbose", action="store_true", help="log every window")


def execute(arguments: argparse.Namespace) -> int:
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
