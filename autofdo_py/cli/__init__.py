"""The command line: the only place that prints or chooses an exit status.

Each command imports what does the work only when it runs, so that `--help` is quick.
"""

import argparse
import atexit
import gc
import inspect
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from autofdo_py.cli import (
    check,
    combining,
    daemon,
    doctor,
    dropins,
    flags,
    memprof,
    offline,
    optimize,
    sampling,
    show,
)
from autofdo_py.cli.terminal import discard_result, flush_result, replace_closed_streams, say
from autofdo_py.support.errors import OUT_OF_MEMORY, AutofdoError, is_out_of_memory

# By name: what adds the options, and what runs the command. The docstring of that is its help.
COMMANDS = {
    "optimize": (optimize.add_optimize_arguments, optimize.optimize),
    "run": (sampling.add_run_arguments, sampling.run),
    "attach": (sampling.add_attach_arguments, sampling.attach),
    "flags": (flags.add_flags_arguments, flags.flags),
    "check": (check.add_check_arguments, check.check),
    "offline": (offline.add_offline_arguments, offline.offline),
    "system": (offline.add_system_arguments, offline.system),
    "daemon": (daemon.add_daemon_arguments, daemon.daemon),
    "export": (daemon.add_export_arguments, daemon.export),
    "merge": (combining.add_merge_arguments, combining.merge),
    "diff": (combining.add_diff_arguments, combining.diff),
    "memprof": (memprof.add_memprof_arguments, memprof.memprof),
    "inspect": (offline.add_inspect_arguments, offline.inspect),
    "show": (show.add_show_arguments, show.show),
    "report": (show.add_report_arguments, show.report),
    "doctor": (doctor.add_doctor_arguments, doctor.doctor),
}
DROP_INS = {
    "create_gcov": (dropins.add_create_gcov_arguments, dropins.create_gcov),
    "profile_merger": (dropins.add_profile_merger_arguments, dropins.profile_merger),
    "dump_gcov": (dropins.add_dump_gcov_arguments, dropins.dump_gcov),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message} (see {self.prog} --help)")
        sys.exit(self.get_default("failure_status") or 2)


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(parser.prog, version("autofdo-py"))
        parser.exit()


def build_parser(only: str = "") -> argparse.ArgumentParser:
    """If `only` names a command, the others are left out, which saves time."""
    parser = _Parser(
        prog="autofdo-py",
        description="Turn Linux perf samples into profiles for GCC's -fauto-profile.",
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    known = COMMANDS | DROP_INS
    for name in [only] if only in known else known:
        add_arguments, execute = known[name]
        about = inspect.getdoc(execute) or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        command.set_defaults(execute=execute, parser=command)
        add_arguments(command)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    words = list(sys.argv[1:] if argv is None else argv)
    if argv is None and (link := sys.argv[0].rpartition(os.sep)[2]) in DROP_INS:
        words.insert(0, link)
    if words and words[0] in DROP_INS:
        wants_version = {"-version", "--version"}.intersection(words)
        words = ["--version"] if wants_version else [words[0], *dropins.respell(words[1:])]
    arguments, unknown = build_parser(*words[:1]).parse_known_args(words)
    # argparse takes only the first run of inputs, but an option may stand between two.
    if hasattr(arguments, "inputs") and not any(word.startswith("-") for word in unknown):
        arguments.inputs += unknown
    elif unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Without `argv`, the process is taken to exist for that alone."""
    replace_closed_streams()
    arguments = None
    try:
        arguments = _parse(argv)
        if argv is None:
            from autofdo_py.support.workers import forgo_blas_threads, tune_process

            forgo_blas_threads()
            tune_process()
            # Exiting is quicker than freeing a large profile, so a cycle that is never collected
            # keeps whatever the command leaves in its arguments.
            arguments.cycle = arguments
            atexit.register(gc.freeze)
        status: int = arguments.execute(arguments)
        flush_result()
        return status
    except AutofdoError as error:
        message = str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader has all it wants
        discard_result()
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        message = OUT_OF_MEMORY
    say(f"error: {message}")  # only now has the traceback let go of the command's memory
    return getattr(arguments, "failure_status", 1)
