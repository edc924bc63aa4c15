"""Constants that datasets, detectors and adaptation share. This module has no imports."""

IGNORE = -1  # class index of a region that is trained and scored as neither object nor background
PAD_VALUE = 114  # 8-bit gray level of the padding around an image, as in Ultralytics
