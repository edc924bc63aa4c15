"""Dataset readers, splits and batch loading."""
