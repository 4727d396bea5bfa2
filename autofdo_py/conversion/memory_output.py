"""Writing a memory profile when there are no execution counts to go with it."""

from pathlib import Path

from autofdo_py.binary.program import StrPath
from autofdo_py.conversion.files import first_bytes, replace_files
from autofdo_py.conversion.output import is_folder
from autofdo_py.formats import gcov, memory_section
from autofdo_py.formats.extensions import MEMORY, attach
from autofdo_py.formats.profile_file import encode_without_counts, open_profile
from autofdo_py.memprof.model import MemoryProfile


def write_memory_profile(
    memory: MemoryProfile, output: StrPath = "fbdata.afdo", gcc: int | None = None
) -> tuple[Path, bool]:
    """Return the file written, and whether it already had execution counts, which are kept.

    Without any, it is for release `gcc`, by default the newest. A folder gets `memory.afdo`.
    """
    path = Path(output, "memory.afdo") if is_folder(output) else Path(output)
    has_counts = False
    if gcov.has_magic(first_bytes(path)):
        with open_profile(path) as old:
            if has_counts := bool(gcov.decode(bytes(old.bare)).profile.functions):
                data = attach(old.bare, {**old.sections(), MEMORY: memory_section.encode(memory)})
    replace_files({path: data if has_counts else encode_without_counts(gcc, memory)})
    return path, has_counts
