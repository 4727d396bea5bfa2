"""Turn Linux perf samples into AutoFDO profiles for GCC.

Names are imported when first used: NumPy alone takes longer to load than `--help` may.
"""

import importlib
from typing import TYPE_CHECKING

from autofdo_py.support.errors import AutofdoError as AutofdoError

_HOMES = {
    "RunOutputs": "run_outputs",
    "SameOutputError": "run_outputs",
    "UnusedRunError": "run_outputs",
    "RecordingCounts": "samples.counts",
    "MemoryRun": "memprof.collect.collector",
    "collect_memory_profile": "memprof.collect.collector",
    "BinaryProfile": "backends.interface",
    "Conversion": "backends.interface",
    "Converter": "pipeline",
    "check_counts_output": "samples.counts_file",
    "write_counts": "samples.counts_file",
    "ExportedMemory": "memprof.formats.llvm_writer",
    "export_memory_profile": "memprof.formats.llvm_writer",
    "ImportedMemory": "memprof.importing",
    "read_memory_profile": "memprof.importing",
    "import_memory_profile": "memprof.importing",
    "write_memory_profile": "memprof.formats.afdo_file",
    "WrittenProfile": "pipeline",
    "check_output": "pipeline",
    "write_profiles": "pipeline",
    "inspect_recording": "samples.recordings",
    "module_samples": "samples.counts",
    "read_recordings": "samples.recordings",
    "Catalogue": "daemon.catalogue",
    "StoredBuild": "daemon.catalogue",
    "load_config": "daemon.config",
    "export_profiles": "daemon.exporting",
    "stored_counts": "daemon.exporting",
    "run_daemon": "daemon.service",
    "diagnose": "report.doctor",
    "read_memory": "memprof.formats.afdo_file",
    "ProfileFile": "backends.afdo.profile_file",
    "read_profile": "backends.afdo.profile_file",
    "CommandError": "samples.live",
    "sample_command": "samples.live",
    "sample_process": "samples.live",
    "MemoryProfile": "memprof.memory_profile",
    "Difference": "report.difference",
    "compare_profiles": "report.difference",
    "Merged": "backends.afdo.merging",
    "merge_profiles": "backends.afdo.merging",
    "optimize_program": "optimize.procedure",
    "CommandFailedError": "optimize.shell",
    "write_report": "report.html_report",
}

if TYPE_CHECKING:
    from autofdo_py.backends.afdo.merging import Merged as Merged
    from autofdo_py.backends.afdo.merging import merge_profiles as merge_profiles
    from autofdo_py.backends.afdo.profile_file import ProfileFile as ProfileFile
    from autofdo_py.backends.afdo.profile_file import read_profile as read_profile
    from autofdo_py.backends.interface import BinaryProfile as BinaryProfile
    from autofdo_py.backends.interface import Conversion as Conversion
    from autofdo_py.daemon.catalogue import Catalogue as Catalogue
    from autofdo_py.daemon.catalogue import StoredBuild as StoredBuild
    from autofdo_py.daemon.config import load_config as load_config
    from autofdo_py.daemon.exporting import export_profiles as export_profiles
    from autofdo_py.daemon.exporting import stored_counts as stored_counts
    from autofdo_py.daemon.service import run_daemon as run_daemon
    from autofdo_py.memprof.collect.collector import MemoryRun as MemoryRun
    from autofdo_py.memprof.collect.collector import (
        collect_memory_profile as collect_memory_profile,
    )
    from autofdo_py.memprof.formats.afdo_file import read_memory as read_memory
    from autofdo_py.memprof.formats.afdo_file import write_memory_profile as write_memory_profile
    from autofdo_py.memprof.formats.llvm_writer import ExportedMemory as ExportedMemory
    from autofdo_py.memprof.formats.llvm_writer import (
        export_memory_profile as export_memory_profile,
    )
    from autofdo_py.memprof.importing import ImportedMemory as ImportedMemory
    from autofdo_py.memprof.importing import import_memory_profile as import_memory_profile
    from autofdo_py.memprof.importing import read_memory_profile as read_memory_profile
    from autofdo_py.memprof.memory_profile import MemoryProfile as MemoryProfile
    from autofdo_py.optimize.procedure import optimize_program as optimize_program
    from autofdo_py.optimize.shell import CommandFailedError as CommandFailedError
    from autofdo_py.pipeline import Converter as Converter
    from autofdo_py.pipeline import WrittenProfile as WrittenProfile
    from autofdo_py.pipeline import check_output as check_output
    from autofdo_py.pipeline import write_profiles as write_profiles
    from autofdo_py.report.difference import Difference as Difference
    from autofdo_py.report.difference import compare_profiles as compare_profiles
    from autofdo_py.report.doctor import diagnose as diagnose
    from autofdo_py.report.html_report import write_report as write_report
    from autofdo_py.run_outputs import RunOutputs as RunOutputs
    from autofdo_py.run_outputs import SameOutputError as SameOutputError
    from autofdo_py.run_outputs import UnusedRunError as UnusedRunError
    from autofdo_py.samples.counts import RecordingCounts as RecordingCounts
    from autofdo_py.samples.counts import module_samples as module_samples
    from autofdo_py.samples.counts_file import check_counts_output as check_counts_output
    from autofdo_py.samples.counts_file import write_counts as write_counts
    from autofdo_py.samples.live import CommandError as CommandError
    from autofdo_py.samples.live import sample_command as sample_command
    from autofdo_py.samples.live import sample_process as sample_process
    from autofdo_py.samples.recordings import inspect_recording as inspect_recording
    from autofdo_py.samples.recordings import read_recordings as read_recordings
else:
    __all__ = ["AutofdoError", *_HOMES]

    def __dir__():
        return __all__

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
