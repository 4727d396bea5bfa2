"""Joins the stages: recordings, the binaries in them, their profiles, and the files."""
