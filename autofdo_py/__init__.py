"""Turn Linux perf samples into AutoFDO profiles for GCC.

Names are imported when first used: NumPy alone takes longer to load than `--help` may.
"""

import importlib
from typing import TYPE_CHECKING

from autofdo_py.errors import AutofdoError as AutofdoError

_HOMES = {
    "RecordingCounts": "aggregate.counts",
    "MemoryRun": "allocations.command",
    "collect_memory_profile": "allocations.command",
    "BinaryProfile": "conversion.converter",
    "Conversion": "conversion.converter",
    "Converter": "conversion.converter",
    "check_counts_output": "conversion.counts_output",
    "write_counts": "conversion.counts_output",
    "ExportedMemory": "conversion.memory_export",
    "export_memory_profile": "conversion.memory_export",
    "ImportedMemory": "conversion.memory_import",
    "read_memory_profile": "conversion.memory_import",
    "import_memory_profile": "conversion.memory_output",
    "write_memory_profile": "conversion.memory_output",
    "WrittenProfile": "conversion.output",
    "check_output": "conversion.output",
    "write_profiles": "conversion.output",
    "inspect_recording": "conversion.recordings",
    "module_samples": "conversion.recordings",
    "read_recordings": "conversion.recordings",
    "Catalogue": "daemon.catalogue",
    "StoredBuild": "daemon.catalogue",
    "load_config": "daemon.config",
    "export_profiles": "daemon.exporting",
    "stored_counts": "daemon.exporting",
    "run_daemon": "daemon.service",
    "diagnose": "doctor",
    "read_memory": "formats.memory.reading",
    "ProfileFile": "formats.profile_file",
    "read_profile": "formats.profile_file",
    "CommandError": "live",
    "sample_command": "live",
    "sample_process": "live",
    "MemoryProfile": "memprof.model",
    "Difference": "merging.difference",
    "compare_profiles": "merging.difference",
    "Merged": "merging.merge",
    "merge_profiles": "merging.merge",
    "optimize_program": "optimize.procedure",
    "CommandFailedError": "optimize.shell",
    "write_report": "report.page.writing",
}

if TYPE_CHECKING:
    from autofdo_py.aggregate.counts import RecordingCounts as RecordingCounts
    from autofdo_py.allocations.command import MemoryRun as MemoryRun
    from autofdo_py.allocations.command import collect_memory_profile as collect_memory_profile
    from autofdo_py.conversion.converter import BinaryProfile as BinaryProfile
    from autofdo_py.conversion.converter import Conversion as Conversion
    from autofdo_py.conversion.converter import Converter as Converter
    from autofdo_py.conversion.counts_output import check_counts_output as check_counts_output
    from autofdo_py.conversion.counts_output import write_counts as write_counts
    from autofdo_py.conversion.memory_export import ExportedMemory as ExportedMemory
    from autofdo_py.conversion.memory_export import export_memory_profile as export_memory_profile
    from autofdo_py.conversion.memory_import import ImportedMemory as ImportedMemory
    from autofdo_py.conversion.memory_import import read_memory_profile as read_memory_profile
    from autofdo_py.conversion.memory_output import import_memory_profile as import_memory_profile
    from autofdo_py.conversion.memory_output import write_memory_profile as write_memory_profile
    from autofdo_py.conversion.output import WrittenProfile as WrittenProfile
    from autofdo_py.conversion.output import check_output as check_output
    from autofdo_py.conversion.output import write_profiles as write_profiles
    from autofdo_py.conversion.recordings import inspect_recording as inspect_recording
    from autofdo_py.conversion.recordings import module_samples as module_samples
    from autofdo_py.conversion.recordings import read_recordings as read_recordings
    from autofdo_py.daemon.catalogue import Catalogue as Catalogue
    from autofdo_py.daemon.catalogue import StoredBuild as StoredBuild
    from autofdo_py.daemon.config import load_config as load_config
    from autofdo_py.daemon.exporting import export_profiles as export_profiles
    from autofdo_py.daemon.exporting import stored_counts as stored_counts
    from autofdo_py.daemon.service import run_daemon as run_daemon
    from autofdo_py.doctor import diagnose as diagnose
    from autofdo_py.formats.memory.reading import read_memory as read_memory
    from autofdo_py.formats.profile_file import ProfileFile as ProfileFile
    from autofdo_py.formats.profile_file import read_profile as read_profile
    from autofdo_py.live import CommandError as CommandError
    from autofdo_py.live import sample_command as sample_command
    from autofdo_py.live import sample_process as sample_process
    from autofdo_py.memprof.model import MemoryProfile as MemoryProfile
    from autofdo_py.merging.difference import Difference as Difference
    from autofdo_py.merging.difference import compare_profiles as compare_profiles
    from autofdo_py.merging.merge import Merged as Merged
    from autofdo_py.merging.merge import merge_profiles as merge_profiles
    from autofdo_py.optimize.procedure import optimize_program as optimize_program
    from autofdo_py.optimize.shell import CommandFailedError as CommandFailedError
    from autofdo_py.report.page.writing import write_report as write_report
else:
    __all__ = ["AutofdoError", *_HOMES]

    def __dir__():
        return __all__

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
