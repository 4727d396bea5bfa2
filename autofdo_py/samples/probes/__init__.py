"""Breakpoint probes: branch directions, indirect targets and values, on any machine."""
