"""Ultralytics YOLO networks behind the detector protocol, with their loss."""
