"""Turn Linux perf samples into AutoFDO profiles for GCC.

The public names are listed in `__init__.pyi`, and imported when first used: NumPy alone takes
longer to load than `--help` may.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
