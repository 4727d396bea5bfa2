"""The compiler wrapper of the gcda route without its matching, to show what that is worth."""

from unittest import mock

from autofdo_py.backends.gcda import wrapper
from autofdo_py.profile.model import SourceProfile
from autofdo_py.profile.stale.matching import MatchedProfile


def _as_it_is(profile: SourceProfile, *_: object) -> MatchedProfile:
    return MatchedProfile(profile, [], set())


without_matching = mock.patch("autofdo_py.backends.gcda.source_counts.match_profile", _as_it_is)

if __name__ == "__main__":
    with without_matching:
        wrapper.main()
