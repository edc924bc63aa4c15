"""The built-in data files."""
