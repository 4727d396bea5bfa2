"""The `memprof` command."""

import argparse
import shlex
from typing import Any

import autofdo_py
from autofdo_py.cli.options import add_debug_dir_argument
from autofdo_py.cli.terminal import say


def add_memprof_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, about: str) -> argparse.ArgumentParser:
        each = actions.add_parser(name, help=about, description=about)
        each.set_defaults(action=name, parser=each)
        return each

    importing = action("import", "Put memory profiles into the memory section of a profile.")
    add = importing.add_argument
    add("inputs", nargs="+", metavar="RAW",
        help="an LLVM raw or indexed profile, a LuaJIT stream, or a profile of ours")  # fmt: skip
    add("-b", "--binary", action="append", default=[], dest="binaries", metavar="BINARY",
        help="the program that wrote a raw profile; repeat it for its libraries")  # fmt: skip
    add_debug_dir_argument(importing)
    add("-o", "--output", required=True, metavar="OUT", help="the profile to write")
    base = importing.add_mutually_exclusive_group().add_argument
    base("--into", metavar="PROFILE", help="start from this profile, and keep all that it holds")
    base("--gcc", type=int, metavar="N",
         help="the release to write for (default: the binary's, else the newest)")  # fmt: skip

    add = action("export", "Write a memory profile for clang, or for a flame graph.").add_argument
    add("profile", metavar="PROFILE", help="a profile with a memory section")
    add("--format", choices=("llvm", "yaml", "folded"), default="llvm",
        help="an indexed profile, YAML for llvm-profdata, or folded stacks "
        "(default: %(default)s)")  # fmt: skip
    add("--weight", choices=("bytes", "count", "live"),
        help="of a folded stack: bytes, allocations, or bytes live at exit "
        "(default: bytes)")  # fmt: skip
    add("-o", "--output", required=True, metavar="OUT", help="the file to write")


def add_memory_view_arguments(parser: argparse.ArgumentParser) -> None:
    """For `show`."""
    add = parser.add_argument_group("with --memory").add_argument
    add("--stacks", action="store_true", help="list each whole call stack, and not each site")
    add("--sort", choices=("bytes", "count", "lifetime", "live"),
        help="rank by bytes, allocations, mean lifetime or bytes live at exit "
        "(default: bytes)")  # fmt: skip
    add("--wrapper", action="append", default=[], metavar="FUNCTION",
        help="count this function's allocations for its callers; may be repeated")  # fmt: skip


def memprof(arguments: argparse.Namespace) -> int:
    """Import memory profiles from LLVM or LuaJIT, or export one for clang or a flame graph."""
    (_import if arguments.action == "import" else _export)(arguments)
    return 0


def _import(arguments: argparse.Namespace) -> None:
    imported = autofdo_py.import_memory_profile(
        arguments.inputs,
        arguments.output,
        arguments.binaries,
        arguments.debug_dir,
        arguments.into,
        arguments.gcc,
    )
    for note in imported.notes:
        say(note)
    alone = "" if arguments.into else ", which has no execution counts for -fauto-profile"
    say(f"imported {imported.contexts:,} allocation contexts into {arguments.output}{alone}")


def _export(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if arguments.format == "folded":
        weight: Any = arguments.weight or "bytes"
        stacks = autofdo_py.export_allocation_stacks(arguments.profile, output, weight)
        say(f"wrote {output}: {stacks:,} stacks")
        return
    if arguments.weight:
        arguments.parser.error("--weight needs --format folded")
    exported = autofdo_py.export_memory_profile(arguments.profile, output, arguments.format)
    say(f"wrote {output}: {exported.contexts:,} allocation contexts, {exported.cold:,} cold")
    if exported.index_command:
        say(f"index it with: {shlex.join(exported.index_command)}")
    say(f"compile with: clang++ {shlex.join(exported.compile_flags)}")
