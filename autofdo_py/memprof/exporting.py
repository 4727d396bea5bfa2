"""Writing the memory section of a profile for clang."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autofdo_py.memprof.formats.llvm_records import LlvmRecords
from autofdo_py.memprof.formats.llvm_writers import encode_indexed, encode_yaml
from autofdo_py.memprof.formats.reading import read_memory
from autofdo_py.memprof.llvm_rule import COLD_SECONDS
from autofdo_py.memprof.model import MemoryProfileError
from autofdo_py.support.output_files import LLVM_MEMORY, MEMORY_YAML, check_writable, replace_files
from autofdo_py.support.paths import StrPath

_FORMATS = {"llvm": (encode_indexed, LLVM_MEMORY), "yaml": (encode_yaml, MEMORY_YAML)}


@dataclass(frozen=True)
class ExportedMemory:
    contexts: int
    cold: int
    clang_flags: tuple[str, ...]
    """What clang needs, besides the profile, to take the cold contexts for cold."""


def export_memory_profile(
    profile: StrPath,
    output: StrPath,
    format: Literal["llvm", "yaml"] = "llvm",
) -> ExportedMemory:
    """Write an indexed profile for -fmemory-profile-use, or YAML for llvm-profdata merge."""
    encode, kind = _FORMATS[format]
    check_writable(Path(output), kind)
    records = LlvmRecords(read_memory(profile))
    if not records.contexts:
        raise MemoryProfileError(
            f"{profile} has no allocations by compiled code, and LLVM's formats cannot hold "
            "LuaJIT's; `show --memory --json` prints those"
        )
    replace_files({Path(output): encode(records)}, kind)
    flags = "-mllvm", f"-memprof-ave-lifetime-cold-threshold={records.cold_seconds}"
    is_default = records.cold_seconds == COLD_SECONDS
    return ExportedMemory(records.contexts, records.cold, () if is_default else flags)
