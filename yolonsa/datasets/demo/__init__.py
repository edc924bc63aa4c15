"""The procedurally drawn demo dataset."""
