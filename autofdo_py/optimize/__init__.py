"""Building a program, profiling it, rebuilding it and measuring what that gained."""

DEFAULT_SAMPLES = 20_000
DEFAULT_TIME_LIMIT = 60
TRAINING_OVERHEAD = 0.6
"""Nobody waits for the answers of a training run, and it ends sooner with denser samples."""
