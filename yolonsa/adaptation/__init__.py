"""Domain adaptation: the EMA teacher, augmentations, pseudo-labels and NSA's losses."""
