"""Listing, matching and decoding the files of a dataset."""
