"""The one error that bad input raises."""


class PerfDataError(Exception):
    """The input is not a perf recording, or is damaged. The message says how."""


def damaged(defect: str) -> PerfDataError:
    """The error for a recording that contradicts itself."""
    return PerfDataError(f"the recording is damaged: {defect}; record or copy it again")
