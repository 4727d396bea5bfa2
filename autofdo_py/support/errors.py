"""The base of every error that names a problem with the user's input or machine."""

import errno
import resource

OUT_OF_MEMORY = "out of memory; free some, or raise the limit (ulimit -v, or that of the cgroup)"

# The dynamic loader and the threading module give no errno, only these words.
_MAPPING_FAILURES = "failed to map segment", "cannot map zero-fill pages", "can't start new thread"


class AutofdoError(Exception):
    """The message names the cause and, where there is one, the remedy."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed. Under `ulimit -v`, that can be in loading a library."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    if any(words in str(error) for words in _MAPPING_FAILURES):
        limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        return any(soft != resource.RLIM_INFINITY for soft, _ in limits)
    return is_out_of_memory(error.__cause__ or error.__context__)
