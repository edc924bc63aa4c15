"""Labellers: the protocol, and one implementation per file."""
