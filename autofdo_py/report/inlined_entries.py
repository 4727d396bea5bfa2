"""How often an inlined call was made.

DWARF gives an inlined call one entry address. When GCC copies the call's code, as jump threading
and loop peeling do, the other copies lose their entry, and so the measured head can be far too
low. Their statements are still counted.
"""

from autofdo_py.profile.model import (
    COLUMN_SHIFT,
    LINE_MASK,
    Instance,
    Location,
    Trait,
    busiest_by_line,
    unpack,
)


def inlined_entries(caller: Instance) -> list[int]:
    """For each inlined call, its head or, if that is more, the count of its first statement.

    That statement may be in a loop, so it counts only as far as the calling line ran.
    """
    entries = []
    lines: dict[Location, int] = {}
    for (call, _), callee in caller.inlined.items():
        first = 0
        if callee.counts and max(callee.counts.values()) > callee.head:
            lines = lines or busiest_by_line(caller.counts) or {0: caller.head}
            most = lines[line] if (line := call & LINE_MASK) in lines else max(lines.values())
            first = min(_first_count(callee), most)
        entries.append(max(callee.head, first))
    return entries


def _first_count(instance: Instance) -> int:
    """That of the first statement, or of the marker before it on the line with the function's name.

    A statement's jumps and calls have a count even in the copies that lost its marker.
    """
    statements: list[tuple[int, int, int]] = []
    for offset, column, at in sorted(
        (unpack(at)[0], at >> COLUMN_SHIFT, at) for at in instance.counts
    ):
        count, traits = instance.counts[at], instance.traits.get(at, 0)
        if offset < 0 or traits & Trait.INSTRUCTION:
            continue
        line, start, before = statements[-1] if statements else (-1, 0, 0)
        if offset == line and (column == start or traits & Trait.BRANCH):
            statements[-1] = line, start, max(before, count)
        elif not statements or (len(statements) == 1 and line == 0):
            statements.append((offset, column, count))
        else:
            break
    return max((count for _, _, count in statements), default=0)
