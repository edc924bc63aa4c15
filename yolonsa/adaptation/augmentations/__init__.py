"""Batched geometric and photometric augmentations that run on the training device."""
