"""The back end for -fauto-profile: a file for one GCC release, with its metadata."""

from pathlib import PurePath

from autofdo_py.backends.afdo.adapt import adapt
from autofdo_py.backends.afdo.cold_counts import COLD
from autofdo_py.backends.afdo.profile_file import ProfileFile, encode_profile
from autofdo_py.backends.afdo.releases import nearest_release
from autofdo_py.backends.afdo.sections import EXECUTIONS, Metadata, Origin
from autofdo_py.backends.interface import BinaryProfile, Conversion, Encoded, EncodeOptions
from autofdo_py.profile.sums import add_up
from autofdo_py.profile.trees import tables_of
from autofdo_py.samples.counts import Event, SampleKind, Unit
from autofdo_py.support.output_files import OutputError


def encode(conversion: Conversion, options: EncodeOptions) -> Encoded:
    """The notes say what the release cannot use."""
    binaries = conversion.binaries
    if options.gcc is None and conversion.built_by is None:
        raise OutputError(f"{binaries[0].path} was not built by GCC; name a release with --gcc")
    release = options.gcc or nearest_release(conversion.built_by or 0)
    event, measured = conversion.event, add_up([binary.profile for binary in binaries])
    file, notes = adapt(measured, release)
    if conversion.branches:
        file.profile.branches = measured.branches_by_site()
    origins = tuple(sorted(_origin(binary, event) for binary in binaries))
    metadata = Metadata(release, _unit(event), COLD, origins)
    extensions = metadata, conversion.memory, measured
    whole = ProfileFile(file.version, file.profile, file.hot_threshold, *extensions)
    data = encode_profile(whole, options.extensions)
    return Encoded(data, tables_of(file.profile).counted_bodies, release, notes)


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
