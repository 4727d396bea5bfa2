"""Turn Linux perf samples into AutoFDO profiles for GCC.

Names are imported when first used: NumPy alone takes longer to load than `--help` may.
"""

import importlib
from typing import TYPE_CHECKING

from autofdo_py.errors import AutofdoError as AutofdoError

_HOMES = {
    "RecordingCounts": "aggregate.counts",
    "BinaryProfile": "conversion.converter",
    "Conversion": "conversion.converter",
    "Converter": "conversion.converter",
    "WrittenProfile": "conversion.output",
    "check_output": "conversion.output",
    "write_profiles": "conversion.output",
    "inspect_recording": "conversion.recordings",
    "module_samples": "conversion.recordings",
    "read_recordings": "conversion.recordings",
    "read_profile": "formats.gcov",
    "CommandError": "live",
    "sample_command": "live",
    "optimize_program": "optimize.procedure",
    "CommandFailedError": "optimize.shell",
}

if TYPE_CHECKING:
    from autofdo_py.aggregate.counts import RecordingCounts as RecordingCounts
    from autofdo_py.conversion.converter import BinaryProfile as BinaryProfile
    from autofdo_py.conversion.converter import Conversion as Conversion
    from autofdo_py.conversion.converter import Converter as Converter
    from autofdo_py.conversion.output import WrittenProfile as WrittenProfile
    from autofdo_py.conversion.output import check_output as check_output
    from autofdo_py.conversion.output import write_profiles as write_profiles
    from autofdo_py.conversion.recordings import inspect_recording as inspect_recording
    from autofdo_py.conversion.recordings import module_samples as module_samples
    from autofdo_py.conversion.recordings import read_recordings as read_recordings
    from autofdo_py.formats.gcov import read_profile as read_profile
    from autofdo_py.live import CommandError as CommandError
    from autofdo_py.live import sample_command as sample_command
    from autofdo_py.optimize.procedure import optimize_program as optimize_program
    from autofdo_py.optimize.shell import CommandFailedError as CommandFailedError
else:
    __all__ = ["AutofdoError", *_HOMES]

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
