"""The errors of this package."""

USE_AUTO = "use --pmu auto"
"""The remedy where the machine simply lacks a source."""


class PmuError(Exception):
    """Sampling cannot be set up. The message is the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class UnsupportedError(PmuError):
    """This machine lacks or forbids one source of samples; another may work."""


class ExecError(PmuError):
    """The command could not be started."""

    def __init__(self, cause: str, remedy: str, exit_status: int) -> None:
        super().__init__(cause, remedy)
        self.exit_status = exit_status
        """As a shell would give: 127 if it was not found, otherwise 126."""
