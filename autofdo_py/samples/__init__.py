"""From perf records to per-module address counts."""
