"""The adaptation losses, one per module."""
