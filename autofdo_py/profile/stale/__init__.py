"""Matching a profile to source that has changed since it was measured."""
