"""Commands that stand in for the programs of google/autofdo, and take their flags."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import suppress

import autofdo_py
from autofdo_py.backends.afdo.releases import CREATE_GCOV_DEFAULT_VERSION, DIALECTS
from autofdo_py.cli import combining, converting, offline
from autofdo_py.cli.options import lines_of
from autofdo_py.cli.terminal import print_line, say

_VERSIONS = sorted({dialect.file_version for dialect in DIALECTS.values()})
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_WITHOUT_EFFECT = (
    "cutoff_percent", "dump_cutoff_percent", "focus_binary_re", "max_ggc_memory", "minloglevel",
    "sample_threshold_frac", "stderrthreshold", "strip_dup_backedge_stride_limit",
    "suffix_elision_policy", "undefok", "v",
)  # fmt: skip
_SWITCHES_WITHOUT_EFFECT = (
    "alsologtostderr", "llc_misses", "logtostderr", "use_discriminator_encoding",
    "use_discriminator_multiply_factor", "use_two_pass_aggregation",
)  # fmt: skip
_SWITCHES = ("debug_dump", "demangle_symbol_names", "use_lbr", *_SWITCHES_WITHOUT_EFFECT)


def add_create_gcov_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--binary", default="data.binary", metavar="FILE",
        help="the profiled program (default: %(default)s)")  # fmt: skip
    add("--profile", default="perf.data", metavar="FILE",
        help="the recording (default: %(default)s)")  # fmt: skip
    add("--gcov", default="fbdata.afdo", metavar="FILE",
        help="the profile to write (default: %(default)s)")  # fmt: skip
    add("--profiler", choices=("perf", "perf_spe", "text"), default="perf",
        help="text reads lists of counted addresses; the other two are alike")  # fmt: skip
    _add_shared_arguments(parser, "that of the GCC that built the binary")


def create_gcov(arguments: argparse.Namespace) -> int:
    """Convert a recording, with the flags of create_gcov.

    A recording with few or no samples in the binary gives a valid profile, a warning and status 0,
    since GCC's bootstrap relies on that.
    """
    from autofdo_py.pipeline import convert_or_warn
    from autofdo_py.samples.text_samples import read_text_samples

    if arguments.llc_misses:
        arguments.parser.error("--llc_misses is not supported")
    converter = autofdo_py.Converter([arguments.binary], allow_thin=True, binary_option="--binary")
    autofdo_py.check_output(arguments.gcov)
    if arguments.profiler == "text":
        counts = read_text_samples(arguments.profile, arguments.binary, arguments.use_lbr)
    else:
        counts = autofdo_py.read_recordings([offline.recording_source(arguments.profile)])
    outcome = convert_or_warn(
        converter, arguments.binary, counts, arguments.gcov, arguments.gcov_version
    )
    if outcome.conversion:
        converting.describe(outcome.conversion, outcome.written, bool(arguments.gcov_version))
    if outcome.warning:
        say(f"warning: {outcome.warning}")
    if arguments.debug_dump:
        _dump(arguments.gcov, arguments.demangle_symbol_names)
    return 0


def add_profile_merger_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="PROFILE", help="profiles of one file version")
    add("--output_file", default="fbdata.afdo", metavar="FILE",
        help="the profile to write (default: %(default)s)")  # fmt: skip
    _add_shared_arguments(parser, "that of the inputs")


def profile_merger(arguments: argparse.Namespace) -> int:
    """Merge profiles, with the flags of profile_merger.

    Like the original, and unlike `merge`, it adds create_gcov's profiles to each other as they are.
    """
    output = arguments.output_file
    merged = autofdo_py.merge_profiles(
        arguments.inputs,
        output,
        version=arguments.gcov_version,
        add_unlabelled=True,
        allow_empty=True,
    )
    combining.describe_merged(merged, output, len(arguments.inputs))
    if arguments.debug_dump:
        _dump(output, arguments.demangle_symbol_names)
    return 0


def add_dump_gcov_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("profile", metavar="PROFILE", help="a profile of any file version")
    _add_shared_arguments(parser)


def dump_gcov(arguments: argparse.Namespace) -> int:
    """Print all counts of a profile, as dump_gcov does."""
    _dump(arguments.profile, arguments.demangle_symbol_names)
    return 0


def _dump(path: str, demangle: bool) -> None:
    from autofdo_py.report.as_written import dump_lines

    for line in dump_lines(autofdo_py.read_profile(path).profile, demangle):
        print_line(line)


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in _TRUE


def _version(text: str) -> int | None:
    with suppress(ValueError):
        if (version := int(text, 0)) in (*_VERSIONS, CREATE_GCOV_DEFAULT_VERSION):
            return None if version == CREATE_GCOV_DEFAULT_VERSION else version
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a file version, {_VERSIONS[0]} to {_VERSIONS[-1]}"
    )


def _add_shared_arguments(parser: argparse.ArgumentParser, version: str | None = None) -> None:
    """`version` is the default of --gcov_version, where that has an effect."""
    parser.allow_abbrev = False
    parser.epilog = "Flags take one dash or two. The original's tuning flags are taken and ignored."
    add = parser.add_argument
    hidden = argparse.SUPPRESS
    add("--gcov_version", type=_version, metavar="N",
        help=f"the file version: 1 for GCC 10 and 11, 2 for 12 to 15, 3 for 16 (default: {version})"
        if version else hidden)  # fmt: skip
    add("--debug_dump", type=_boolean, metavar="BOOL",
        help="print the profile as well" if version else hidden)  # fmt: skip
    add("--demangle_symbol_names", type=_boolean, metavar="BOOL", help="when printing the profile")
    add("--flagfile", action="append", metavar="FILE", help="more flags, one a line")
    add("--use_lbr", type=_boolean, default=True, help=hidden)
    for name in _WITHOUT_EFFECT:
        add(f"--{name}", help=hidden)
    for name in _SWITCHES_WITHOUT_EFFECT:
        add(f"--{name}", type=_boolean, help=hidden)


def respell(words: Sequence[str]) -> list[str]:
    """Turn their command line into one with `--name=value` flags and then the inputs."""
    flags: list[str] = []
    inputs: list[str] = []
    for name, value in _flags(iter(words), inputs):
        if name == "flagfile":
            for path in value.split(","):
                lines = (line for line in lines_of(path, "flag") if line[0] != "#")
                flags += [f"--{each}={text}" for each, text in _flags(lines, inputs)]
        else:
            flags.append(
                "--help" if name.startswith("help") or name == "h" else f"--{name}={value}"
            )
    return [*flags, *["--"] * bool(inputs), *inputs]


def _flags(words: Iterator[str], inputs: list[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        name, has_value, value = word.lstrip("-").partition("=")
        if word == "--":
            inputs += words
        elif not word.startswith("-") or not name:
            inputs.append(word)
        elif has_value:
            yield name, value
        elif name.removeprefix("no") in _SWITCHES:
            yield name.removeprefix("no"), str(name in _SWITCHES)
        else:
            yield name, next(words, "")
