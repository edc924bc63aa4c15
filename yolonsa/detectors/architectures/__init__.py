"""Detectors that are not Ultralytics models."""
