"""A measure of work that, unlike time, is the same on every run."""

import sys


def lines_run(function):
    """How many lines of Python a call executes."""
    lines = 0

    def count(_frame, _event, _argument):
        nonlocal lines
        lines += 1
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return lines
