"""Collecting a memory profile from a running program that was not built for it."""
