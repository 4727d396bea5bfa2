"""Settings for processes that are all ours: the command line and the workers, never a caller's."""

import gc
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
_KEPT_BYTES = 32 << 20
_OBJECTS_PER_COLLECTION = 200_000


def tune_process() -> None:
    """Suit the allocators to large temporary arrays and to large trees without cycles."""
    import ctypes

    gc.set_threshold(_OBJECTS_PER_COLLECTION, 50)
    # Otherwise glibc hands each large array back to the kernel, which must clear it again.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES // 4)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def forgo_blas_threads() -> None:
    """Keep NumPy and SciPy, whenever they are imported, from starting threads that only spin.

    The user's commands must not notice. They get `os.environ`, which this bypasses, or are forked.
    """
    if _BLAS_THREADS not in os.environ:
        os.putenv(_BLAS_THREADS, "1")
        os.register_at_fork(after_in_child=lambda: os.unsetenv(_BLAS_THREADS))
