"""Deterministic inputs. Each program trains on one subject and is timed on another."""
