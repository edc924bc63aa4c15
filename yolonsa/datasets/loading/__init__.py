"""Deterministic batch loading."""
