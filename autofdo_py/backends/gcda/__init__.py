"""Edge counts for `-fprofile-use`, fitted to the control-flow graphs that GCC itself reports."""
