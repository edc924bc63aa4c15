"""Matching, recognising and interpreting label files, independent of their format."""
