"""The steering rules: where the profile for one GCC release departs from what was measured.

Each names the function in GCC's source that makes it necessary. tests/afdo/test_rules.py has a
reproducer for each, which compiles a program with the rule and without.
"""

from dataclasses import dataclass

NEWEST = 17


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    first_release: int
    last_release: int
    gcc_function: str


CUT_COLD_COUNTS = Rule("cut-cold-counts", 10, 15, "get_hot_bb_threshold")
"""The threshold is always 0, so every count over 1 is hot. Counts below ours are written as 1."""
ONE_FOR_ZERO = Rule("one-for-zero", 10, NEWEST, "afdo_set_bb_count")
"""Code that never ran gets 1, since GCC 16 guesses the count of a block with 0. Older releases get
it too, so that all files mark cold code in one way."""
RAISE_HEAD = Rule("raise-head", 10, NEWEST, "rebuild_frequencies")
"""GCC 14 and 15 can recompute a function's counts from its head count. If that is 0, they all
become 0, hot loops too. So it gets 1."""
HEAD_COVERS_ENTRY = Rule("head-covers-entry", 12, 12, "execute_fixup_cfg")
"""A function is scaled down by its head count over the count of its first block. So the head is
raised to the count of the line that names the function. 12.2 needs this, and 12.5 does not."""
LIST_CALLERS = Rule("list-callers", 10, NEWEST, "ipa_propagate_frequency")
"""If the callers of a hot static function are not in the profile, GCC 16 can optimise it for size,
and its clones are not hot on 10 and 11 (`update_profiling_info`). So callers are listed although
they have no samples."""
LIST_UNKNOWN = Rule("list-unknown", 16, NEWEST, "afdo_annotate_cfg")
"""A function that the profile lacks is optimised for size. One of which nothing is known is listed
with a hot head and no lines, so that GCC guesses them."""
COPY_INLINED = Rule("copy-inlined", 10, 15, "get_function_instance_by_inline_stack")
"""The counts of a call that is not inlined again are lost. Hot ones also go to the callee."""
COUNT_INLINED_CALLS = Rule("count-inlined-calls", 10, 15, "afdo_set_bb_count")
"""The block of such a call has no count, and is cold. Its line gets the callee's entries."""
OUTLINE_CONSTRUCTORS = Rule("outline-constructors", 16, NEWEST, "match_with_target")
"""No name matches an inlined constructor or destructor, so its counts go to its own body."""
OUTLINE_RECURSION = Rule("outline-recursion", 10, 11, "afdo_vpt_for_early_inline")
"""GCC dies on a function that is inlined into itself through an indirect call, so the inlined
counts go to the function's own body."""
OUTLINE_ARGUMENTS = Rule("outline-arguments", 10, 15, "find_icall_target_map")
"""Whatever is inlined on the line of an indirect call is taken for its target, as the `f` of
`f(p(x))` would be. It goes to its own body, unless it is the promoted target."""
NO_TARGETS = Rule("no-targets", 10, 11, "afdo_indirect_call")
"""The histogram of an indirect call is filled in the wrong order, so its targets are never used.
GCC 11 takes a target's count for the histogram's length, and dies if it is large."""
STAR_ASM_LABELS = Rule("star-asm-labels", 10, 15, "get_index_by_decl")
"""A function with an asm label is looked up as `*label`."""
WITHHOLD_NAMESAKES = Rule("withhold-namesakes", 10, NEWEST, "get_function_instance_by_decl")
"""Functions that GCC cannot tell apart would get each other's counts. If several of them are hot,
none gets any, and they are compiled as without a profile."""
WITHHOLD_CROWDED = Rule("withhold-crowded", 10, 15, "afdo_propagate_edge")
"""If two busy branches share one count, GCC works out that one of their ways is never taken. The
function gets no counts, and is compiled as without a profile."""
OMIT_PARTIAL = Rule("omit-partial", 10, NEWEST, "afdo_set_bb_count")
"""GCC takes each count for exact. One that lacks some copies of its statement is left out, for GCC
to work out from the flow."""
OMIT_DOUBTFUL = Rule("omit-doubtful", 10, 15, "afdo_set_bb_count")
"""A cold count is left out too, unless it is that of a statement marker with code beside it."""
OMIT_MOVED = Rule("omit-moved", 16, NEWEST, "afdo_set_bb_count")
"""So is the count of an instruction that may have been hoisted or sunk. Older releases keep it,
since they take a block for cold if the flow does not give its count."""
OMIT_UNENTERED = Rule("omit-unentered", 16, NEWEST, "afdo_propagate_edge")
"""In a function that was not seen to be entered, the way to its hot loops has no samples either.
With a count of 1 on each line, an early return would seem certain and a loop endless. So lines
without samples are left for GCC to guess."""
KEEP_IF_CONVERTED = Rule("keep-if-converted", 10, NEWEST, "afdo_calculate_branch_prob")
"""After if-conversion, the `x` of `if (c) x;` runs as often as the condition, and GCC would take
the branch for certain. It gets half, so that GCC if-converts it again."""
RESTORE_LOAD_BRANCH = Rule("restore-load-branch", 10, NEWEST, "predictable_edge_p")
"""If that `x` loads, as in a walk over a tree, a conditional move makes each load wait for the
comparison. It gets 99%, which makes the branch predictable, and so brings it back."""

RULES = {rule.name: rule for rule in list(globals().values()) if isinstance(rule, Rule)}


def rules_for(release: int) -> frozenset[Rule]:
    return frozenset(r for r in RULES.values() if r.first_release <= release <= r.last_release)
