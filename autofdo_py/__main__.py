"""`python -m autofdo_py`."""

import sys

from autofdo_py.cli import main

sys.exit(main())
