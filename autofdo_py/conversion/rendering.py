"""Making a GCC profile, with its metadata, out of the profiles of some binaries."""

from collections.abc import Sequence
from pathlib import PurePath

from autofdo_py.aggregate.counts import Event, SampleKind, Unit
from autofdo_py.conversion.converter import BinaryProfile, Conversion
from autofdo_py.formats.adapt import adapt
from autofdo_py.formats.floors import COLD
from autofdo_py.formats.metadata import EXECUTIONS, Metadata, Origin
from autofdo_py.formats.profile_file import ProfileFile


def gcc_profile(
    conversion: Conversion, binaries: Sequence[BinaryProfile], release: int
) -> ProfileFile:
    """The file for one release, of some of the conversion's binaries."""
    event = conversion.event
    file = adapt([(binary.profile, binary.built_by) for binary in binaries], release)
    origins = tuple(sorted(_origin(binary, event) for binary in binaries))
    metadata = Metadata(release, _unit(event), COLD, origins)
    return ProfileFile(file.version, file.profile, file.hot_threshold, metadata, conversion.memory)


def _origin(binary: BinaryProfile, event: Event) -> Origin:
    code = binary.program.code
    return Origin(
        name=PurePath(code.path).name,
        build_id=(code.build_id or b"").hex(),
        built_by=binary.built_by or 0,
        event=event.name,
        kind=event.kind.value,
        inferred=binary.inferred,
        samples=binary.samples,
    )


def _unit(event: Event) -> str:
    """Counts are executions if the event gives their scale; otherwise, only in proportion."""
    exact = {(SampleKind.BRANCH_STACK, Unit.TAKEN_BRANCHES), (SampleKind.IP, Unit.INSTRUCTIONS)}
    if event.kind is SampleKind.SPE or (event.kind, event.unit) in exact:
        return EXECUTIONS
    return f"{event.name if event.unit is Unit.OTHER else event.unit.value} by {event.kind.value}"
