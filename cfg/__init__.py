"""The built-in schemes, models and sweeps."""
