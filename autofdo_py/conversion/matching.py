"""Deciding which of a recording's modules are a given binary."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath

import numpy as np

from autofdo_py.aggregate.counts import AddressCounts, Module, RecordingCounts, SampleKind
from autofdo_py.binary.disassembly import Disassembler
from autofdo_py.binary.elf import NO_ADDRESS
from autofdo_py.binary.instructions import Kind
from autofdo_py.binary.program import Program
from autofdo_py.conversion.recordings import module_samples
from autofdo_py.errors import AutofdoError
from autofdo_py.flow.samples import PlacedCounts

PAGE_SIZES = (4096, 16384, 65536)
MAX_MISFIT = 0.02
"""The share of distinct addresses that may miss: hardware errs, and so does a disassembler."""
MIN_PROOF = 8
"""Distinct addresses that must fit before a module of another name is taken for the binary."""


class NoSamplesError(AutofdoError):
    """The recording has no samples in the binary."""


class MismatchError(AutofdoError):
    """The recording is of another build of the binary."""


def find_modules(counts: RecordingCounts, disassembler: Disassembler) -> set[Module]:
    """Return the modules that are this program; raise an error that says why if there are none."""
    program = disassembler.program
    elf = program.code
    modules = {module for module, _ in counts.modules}
    by_id = {m for m in modules if elf.build_id and m.has_build_id(elf.build_id)}
    path = os.path.realpath(elf.path)
    names = {PurePath(name).name.removesuffix(".unstripped") for name in (path, elf.path)}
    is_kernel = elf.code_segments[0].address < 0
    named = {m for m in modules if PurePath(m.path).name in names or (m.is_kernel and is_kernel)}
    anonymous = {module for module in modules if module.build_id is None}

    def fitting(candidates: Iterable[Module], least: int) -> set[Module]:
        return {m for m in candidates if _proof(counts, m, disassembler) >= least}

    at_path = {module for module in named if module.path == path}
    # A file of the same name elsewhere is taken only when nothing better identifies the binary.
    paths = {path, *(module.path for module in by_id)}
    found = by_id | fitting((m for m in named & anonymous if m.path in paths), 0)
    if not found and not at_path:
        found = fitting(named & anonymous, 0) or fitting(anonymous - named, MIN_PROOF)
        if len({module.path for module in found}) > 1:
            raise MismatchError(
                f"the recording has no build ids, and {elf.path} could be any of "
                f"{', '.join(sorted({m.path for m in found}))}; give it by the path it ran from"
            )
    if found:
        return found
    if named:
        raise MismatchError(_another_build(program, min(at_path or named, key=repr)))
    raise NoSamplesError(f"no samples in {elf.path}: {where_samples_are(counts)}")


def _another_build(program: Program, module: Module) -> str:
    ours = program.code.build_id
    reason = (
        f"its build id is {ours.hex() if ours else 'missing'}, not {module.build_id.hex()}"
        if module.build_id
        else "the sampled addresses do not fit its instructions"
    )
    return (
        f"{program.code.path} is not the build that was recorded as {module.path}: {reason}; "
        "use the binary that ran, or record again"
    )


def where_samples_are(counts: RecordingCounts) -> str:
    """The end of a message about samples that are not where they were expected."""
    samples = module_samples(counts)
    if not samples:
        return "the recording has no samples in any file; check the command, --pid and --comm"
    busiest = ", ".join(f"{m.path} ({n / samples.total():.0%})" for m, n in samples.most_common(3))
    return f"they are in {busiest}; name the binary that does the work with -b"


def _proof(counts: RecordingCounts, module: Module, disassembler: Disassembler) -> int:
    """How many sampled addresses speak for the module being this program; -1 if it cannot be."""
    program = disassembler.program
    checked = 0
    for (recorded, event), each in counts.modules.items():
        if recorded != module:
            continue
        if not (module.is_kernel or _mapping_fits(each, program)):
            return -1
        placed = PlacedCounts.of(each, module, program)
        code = disassembler.decode(placed.functions(program))
        sampled, sources = placed.addresses.addresses[0], placed.branches.addresses[0]
        outside_code = np.count_nonzero(sampled == NO_ADDRESS)
        # The PLT and some start-up code have no symbols, and so say nothing.
        sampled, sources = (a[program.functions.index_at(a) >= 0] for a in (sampled, sources))
        branches = code.index_of(np.unique(sources))
        # Interrupts leave entries at any instruction, but seldom twice at the same one.
        misses = np.count_nonzero(code.index_of(sampled) < 0) + np.count_nonzero(branches < 0)
        index = code.index_of(placed.branches.addresses[0])
        seen = placed.branches.samples[index >= 0]
        on_plain_code = seen[code.kind[index[index >= 0]] < Kind.SLOW].sum()
        total = len(sampled) + len(branches)
        if (
            outside_code + misses > MAX_MISFIT * total
            or on_plain_code > 5 * MAX_MISFIT * seen.sum()
        ):
            return -1
        # Where all instructions have one size, any address is on a boundary.
        if program.code.machine == "aarch64" and event.kind is SampleKind.IP:
            if _was_replaced(module, program):
                return -1
        else:
            checked += total
    return checked


def _mapping_fits(counts: AddressCounts, program: Program) -> bool:
    """Whether some mapping is as long as a code segment. Old loaders map the whole file first."""
    mapped_ends = {offset + length for offset, length in counts.mappings}
    whole_file = max((length for offset, length in counts.mappings if offset == 0), default=0)
    for segment in program.code.code_segments:
        end = segment.file_offset + segment.size
        if whole_file >= end or any(end + -end % page in mapped_ends for page in PAGE_SIZES):
            return True
    return False


def _was_replaced(module: Module, program: Program) -> bool:
    """Whether the file at the recorded path, on the recorded device, is now another one."""
    status = Path(program.code.path).stat()
    return (
        module.inode is not None
        and module.path == os.path.realpath(program.code.path)
        and module.inode[:2] == (os.major(status.st_dev), os.minor(status.st_dev))
        and module.inode[2] != status.st_ino
    )
