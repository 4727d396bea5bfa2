"""How much faster real programs get with our profiles, beside the other ways to get a profile.

Run `python -m benchmarks.quality --help`. For experiments, start from `workbench.Workbench`.
"""
