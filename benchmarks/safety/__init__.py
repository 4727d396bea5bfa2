"""Checks on generated programs that our profiles never make GCC treat hot code as cold."""
