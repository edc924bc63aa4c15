"""Adapters to other tools: the Ultralytics trainer and the experiment loggers."""
