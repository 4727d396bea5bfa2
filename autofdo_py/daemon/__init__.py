"""Continuous profiling: the loop that samples in windows, its store, and exports from it."""
