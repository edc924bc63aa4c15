"""The detector protocol, its implementations, and the loading of their weights."""
