"""Deciding which binary each sampled mapping is."""
