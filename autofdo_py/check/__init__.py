"""Whether a build used a profile, and whether the profile still fits its source."""

DEFAULT_THRESHOLD = 0.9
