"""For GCC 10, the blocks of a function as its profile pass numbers them.

That pass splits a block after each call that may not return, adds or removes empty blocks on some
edges, and numbers the blocks anew. Later releases dump the result. For GCC 10 we have only the
function as it was before, and the arcs and lines in the notes file, so the two graphs are matched.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from autofdo_py.backends.gcda.format import ENTRY, EXIT, FAKE, FunctionNotes

BLOCK = "\n;;   basic block "
_SUCCESSOR = re.compile(r"  (\d+|EXIT) (.*)")
_LINE_NUMBER = re.compile(r"  \[.*?:(\d+):\d+\] ")
_CALL = re.compile(r"(?!.*\] (?:if|switch|#) ).*[\w)] \(.*\);")


class _Chains:
    """A graph whose nodes are the runs of blocks that nothing enters or leaves midway.

    Splitting a block does not change it.
    """

    def __init__(self, successors: dict[int, list[int]]) -> None:
        self.successors = successors
        self.ways_in = Counter(target for each in successors.values() for target in each)
        following = {
            block: each[0]
            for block, each in successors.items()
            if block != ENTRY and len(each) == 1 and each[0] != EXIT and self.ways_in[each[0]] == 1
        }
        inner = {ENTRY, *following.values()}
        self.blocks = {head: [head] for head in successors if head not in inner}
        """By the first block, in the order of the function's text."""
        for chain in self.blocks.values():
            while chain[-1] in following:
                chain.append(following[chain[-1]])

    def after(self, head: int) -> list[int]:
        return self.successors[self.blocks[head][-1]]

    def is_on_edge(self, head: int) -> bool:
        return head != EXIT and self.ways_in[head] == len(self.after(head)) == 1


def renumbered(body: str, notes: FunctionNotes) -> str:
    """The text that a later release would dump, or none if the graphs do not match."""
    code: dict[int, list[str]] = {}
    chances: dict[int, dict[int, str]] = {ENTRY: {}}
    for text in body.split(BLOCK)[1:]:
        block = int(text.partition(",")[0])
        statements, _, edges = text.partition("\n;;    succ:")
        code[block] = [line for line in statements.split("\n") if line.startswith("  ")]
        chances[block] = {
            EXIT if target == "EXIT" else int(target): chance
            for target, chance in _SUCCESSOR.findall(edges)
            if "ABNORMAL" not in chance
        }
        if re.search(r"\n;; +(pred: +)?ENTRY ", statements):
            chances[ENTRY] = {block: ""}
    before = _Chains({block: [*each] for block, each in chances.items()})
    successors: dict[int, list[int]] = {block: [] for block in (ENTRY, *range(2, notes.blocks))}
    for source, target, flags in notes.arcs:
        if not flags & FAKE:
            successors[source].append(target)
    after = _Chains(successors)
    if not (heads := _match(before, after)):
        return ""

    new_code: dict[int, list[str]] = defaultdict(list)
    new_chances = {}
    for old, new in heads.items():
        chain, pieces = before.blocks[old], after.blocks[new]
        for piece, line in _share_out([code[block] for block in chain], pieces, notes):
            new_code[piece].append(line)
        new_chances[pieces[-1]] = [*chances[chain[-1]].values()]
    parts = []
    for block in range(2, notes.blocks):
        ways = dict(zip(successors[block], new_chances.get(block, ["[always]"]), strict=True))
        edges = "\n;;   ".join(
            f"    {'EXIT' if target == EXIT else target} {chance}"
            for target, chance in ({EXIT: "[never]"} | ways).items()
        )
        parts.append("\n".join([f"{BLOCK}{block},", *new_code[block], f";;    succ:{edges}"]))
    return "".join(parts)


def _match(before: _Chains, after: _Chains) -> dict[int, int]:
    """The new first block of each old chain. Both graphs list a block's edges in one order."""
    heads, reached = {EXIT: EXIT}, {EXIT}
    # What only an abnormal edge leads to, such as a computed goto's label, is paired by its order.
    old_roots = (head for head in _roots_first(before) if head not in heads)
    new_roots = (head for head in _roots_first(after) if head not in reached)
    pending = [(before.successors[ENTRY], after.successors[ENTRY])]
    while pending:
        olds, news = pending.pop()
        if len(olds) != len(news):
            return {}
        for old, new in zip(olds, news, strict=True):
            if after.is_on_edge(new) and not before.is_on_edge(old):
                reached.add(new)
                (new,) = after.after(new)
            elif before.is_on_edge(old) and not after.is_on_edge(new):
                (old,) = before.after(old)
            if old not in heads and new not in reached:
                heads[old] = new
                reached.add(new)
                pending.append((before.after(old), after.after(new)))
            elif heads.get(old) != new:
                return {}
        if not pending and (root := next(old_roots, None)):
            pending.append(([root], [next(new_roots, EXIT)]))
    del heads[EXIT]
    return heads if reached >= after.blocks.keys() else {}


def _roots_first(chains: _Chains) -> list[int]:
    """Those that no edge leads to, and then those that may head a cycle."""
    heads = [head for head in chains.blocks if chains.ways_in[head] != 1]
    return sorted(heads, key=lambda head: chains.ways_in[head] > 0)


def _share_out(
    blocks: list[list[str]], pieces: list[int], notes: FunctionNotes
) -> Iterator[tuple[int, str]]:
    """Give each statement of a chain to one of its new blocks.

    The notes have no columns, so of two calls on a line one may land a block too late. That block
    runs as often, unless the call does not return.
    """
    lines = [notes.lines.get(piece, []) for piece in pieces]
    at, is_complete, may_end = 0, False, False
    for block in blocks:
        for statement in block:
            if statement.lstrip().startswith(("else", "goto <")):
                continue
            if may_end and is_complete and at + 1 < len(pieces):
                at, is_complete = at + 1, False
            if found := _LINE_NUMBER.match(statement):
                line = int(found[1])
                if line not in lines[at]:
                    later = (n for n in range(at + 1, len(pieces)) if line in lines[n])
                    at = next(later, at)
                    is_complete = False
                is_complete |= lines[at][-1:] == [line]
                if statement.startswith(("if (", "switch ("), found.end()):
                    at = len(pieces) - 1
            yield pieces[at], statement
            may_end = bool(_CALL.match(statement))
        may_end = True
