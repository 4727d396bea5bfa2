"""Measurements of autofdo-py. They are run from a checkout and are not installed."""
