"""Converts the NumPy arrays and PIL images of `source=` to RGB pixels."""

from typing import Any

import cv2
import numpy as np
from PIL import Image as PilImage
from PIL import ImageOps

from yolonsa.datasets.io.bit_depth import IntensityRanges, convert_to_uint8
from yolonsa.engine.inference.predictor import Image
from yolonsa.errors import YolonsaError


def validate_memory_image(image: Any) -> None:
    """Raise `YolonsaError` unless `convert_to_rgb` accepts `image`."""
    if not isinstance(image, np.ndarray | PilImage.Image):
        raise YolonsaError(
            f"source= does not accept a {type(image).__name__}. Pass a path, a NumPy array or a PIL image, or a list."
        )
    if isinstance(image, np.ndarray):
        has_image_shape = image.ndim == 2 or (image.ndim == 3 and image.shape[2] in (1, 3, 4))
        if not (has_image_shape and image.size and image.dtype.kind in "uif"):
            raise YolonsaError(
                f"source= has a {image.dtype} array of shape {image.shape}. "
                "Expected numbers of shape (height, width) or (height, width, channels), in BGR order."
            )


def convert_to_rgb(image: np.ndarray | PilImage.Image, ranges: IntensityRanges) -> Image:
    """Return a copy of `image` as `read_image` would return it from a file.

    Args:
        image: A grey, BGR or BGRA array, or a PIL image, whose EXIF orientation is applied.
        ranges: The scale of pixels that do not have 8 bits.

    Returns:
        (H, W, 3) RGB pixels.
    """
    if isinstance(image, PilImage.Image):
        try:
            image = ImageOps.exif_transpose(image)
        except (OSError, ValueError) as error:  # PIL decodes lazily, from a file that may be truncated or closed
            raise YolonsaError(f"source= has a PIL image that cannot be decoded ({error}).") from error
        if not image.mode.startswith(("I", "F")):  # those modes have one channel of over 8 bits
            return np.array(image.convert("RGB"))
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
    return cv2.cvtColor(convert_to_uint8(pixels, ranges), cv2.COLOR_BGR2RGB)
