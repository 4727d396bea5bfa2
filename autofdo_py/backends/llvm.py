"""The back end for clang: LLVM's sample profile, as text."""

from autofdo_py.backends.interface import Conversion, Encoded, EncodeOptions, encode_lines, one_line
from autofdo_py.profile.model import (
    LINE_MASK,
    LINE_SHIFT,
    Function,
    Instance,
    SourceProfile,
    without_columns,
)
from autofdo_py.profile.names import standalone_name


def encode(conversion: Conversion, options: EncodeOptions) -> Encoded:
    """Clang numbers discriminators in its own way, so each line gets its largest count."""
    by_line = SourceProfile()
    for binary in conversion.binaries:
        for function, body in binary.profile.functions.items():
            by_line.add_function(
                Function(_name(function)), without_columns(body, LINE_MASK, LINE_MASK)
            )
    lines: list[str] = []
    for function, body in sorted(by_line.functions.items()):
        total, own = _lines(body, " ")
        lines += [f"{function.name}:{total}:{body.head}", *own] if total else []
    return encode_lines(conversion, lines)


def _name(function: Function) -> str:
    return one_line(standalone_name(function.name)) or "<unnamed>"


def _lines(instance: Instance, indent: str) -> tuple[int, list[str]]:
    total, lines = sum(instance.counts.values()), []
    for at in sorted(instance.counts.keys() | instance.targets.keys()):
        targets = sorted(instance.targets.get(at, {}).items())
        calls = "".join(f" {one_line(name)}:{count}" for name, count in targets)
        lines.append(f"{indent}{at >> LINE_SHIFT}: {instance.counts.get(at, 0)}{calls}")
    for at, function in sorted(instance.inlined):
        callee_total, own = _lines(instance.inlined[at, function], indent + " ")
        lines += [f"{indent}{at >> LINE_SHIFT}: {_name(function)}:{callee_total}", *own]
        total += callee_total
    return total, lines
