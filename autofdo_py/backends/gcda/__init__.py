"""Edge counts for `-fprofile-use`, fitted to the control-flow graphs that GCC itself reports."""

GCDA_RELEASES = range(10, 17)
