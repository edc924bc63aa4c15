"""Images with a transparent background, held as (H, W, 4) pixels whose colours are premultiplied by alpha.

Premultiplying erases the colours that are stored under transparent pixels, and makes resizing exact at edges.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.constants import PAD_VALUE

MAX_HIDDEN_ALPHA = 15  # a renderer's shadow catcher leaves faint noise
_MIN_HIDDEN_FRACTION = 0.01

Pixels = NDArray[np.uint8]


def is_transparent(pixels: Pixels) -> bool:
    """Return whether `pixels` have an alpha channel. `read_image` keeps one only if `attach_alpha` does."""
    return pixels.shape[2] == 4


def attach_alpha(colours: Pixels, alpha: Pixels, is_premultiplied: bool = False) -> Pixels:
    """Return premultiplied (H, W, 4) pixels if the (H, W) `alpha` hides a background, else the (H, W, 3) `colours`.

    Engines also write alpha that means nothing: partial values everywhere, or zero over a whole scene. A black
    frame with zero alpha is an empty render.
    """
    hidden_count = np.count_nonzero(alpha <= MAX_HIDDEN_ALPHA)
    if hidden_count < _MIN_HIDDEN_FRACTION * alpha.size or (hidden_count == alpha.size and colours.any()):
        return colours
    return np.dstack([colours if is_premultiplied else _scale_by_alpha(colours, alpha), alpha])


def flatten_alpha(pixels: Pixels, background: Pixels | None = None) -> Pixels:
    """Return (H, W, 3) `pixels` over an (H, W, 3) `background`, by default the grey of padding."""
    if not is_transparent(pixels):
        return pixels
    colours = np.ascontiguousarray(pixels[..., :3])
    background = np.full_like(colours, PAD_VALUE) if background is None else background
    return cv2.add(colours, _scale_by_alpha(background, 255 - pixels[..., 3]))


def unpremultiply_alpha(pixels: Pixels) -> Pixels:
    """Return (H, W, 4) `pixels` with straight alpha. Hidden pixels get the mean visible colour, to avoid fringes."""
    straight, is_hidden = cv2.cvtColor(pixels, cv2.COLOR_mRGBA2RGBA), pixels[..., 3] <= MAX_HIDDEN_ALPHA
    if not is_hidden.all():
        straight[is_hidden, :3] = straight[~is_hidden, :3].mean(0)
    return straight


def _scale_by_alpha(colours: Pixels, alpha: Pixels) -> Pixels:
    return cv2.multiply(colours, cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255)
