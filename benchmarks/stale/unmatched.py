"""The compiler wrapper of the gcda route without its matching, to show what that is worth."""

import copy
from unittest import mock

from autofdo_py.backends.gcda import wrapper
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.names import standalone_name
from autofdo_py.profile.stale.matching import MatchedProfile
from autofdo_py.profile.stale.source import Source


def _as_it_is(profile: SourceProfile, source: Source, *_: object) -> MatchedProfile:
    """As for -fauto-profile, lines count from wherever a function of the same name is now."""
    source.read(bool)
    profile = copy.deepcopy(profile)
    pending = list(profile.functions.items())
    for function, instance in pending:  # which grows meanwhile
        lines = [each.line for each in source.by_name.get(standalone_name(function.name), [])]
        instance.line = min(
            lines, key=lambda line: abs(line - instance.line), default=instance.line
        )
        pending += [(callee, inlined) for (_, callee), inlined in instance.inlined.items()]
    return MatchedProfile(profile, [], set())


without_matching = mock.patch("autofdo_py.backends.gcda.source_counts.match_profile", _as_it_is)

if __name__ == "__main__":
    with without_matching:
        wrapper.main()
