"""Building a program, profiling it, rebuilding it and measuring what that gained."""

DEFAULT_SAMPLES = 20_000
DEFAULT_TIME_LIMIT = 60
