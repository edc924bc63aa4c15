"""Draw boxes and class names on an image."""

from colorsys import hsv_to_rgb
from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from yolonsa.constants import IGNORE

Colour = tuple[int, ...]
BORDER_COLOUR = (30, 30, 30)


def get_class_colour(index: int) -> Colour:
    """Return a light RGB colour for class `index`. Golden-ratio hue steps separate consecutive classes."""
    if index == IGNORE:
        return (170, 170, 170)
    return tuple(round(255 * channel) for channel in hsv_to_rgb((0.3 + index * 0.618) % 1, 0.65, 1))


def format_colour(colour: Colour) -> str:
    """Return the RGB `colour` in CSS's hexadecimal notation."""
    return f"#{bytes(colour).hex()}"


def draw_outlines(image: NDArray[np.uint8], xyxy: ArrayLike, colours: list[Colour]) -> NDArray[np.uint8]:
    """Return a copy of the (H, W, 3) RGB `image` with an outline just outside each of the (N, 4) pixel boxes `xyxy`."""
    annotated, line_width = image.copy(), 1 + (max(image.shape[:2]) > 400)
    boxes, last_pixel = np.reshape(xyxy, (-1, 2, 2)).round().astype(int), np.subtract(image.shape[1::-1], 1)
    # The outermost line is dark, which keeps a light colour visible on the sky.
    for margin in reversed(range(line_width + 1)):
        for corners, colour in zip(boxes, colours, strict=True):
            # Clipped, so that a box at the border of the image keeps all four sides.
            points = np.add(corners, [[-1 - margin], [margin]]).clip(0, last_pixel)
            cv2.rectangle(annotated, *points.tolist(), colour if margin < line_width else BORDER_COLOUR)
    return annotated


def draw_boxes(
    image: NDArray[np.uint8], xyxy: ArrayLike, classes: ArrayLike, names: list[str], scores: ArrayLike | None = None
) -> NDArray[np.uint8]:
    """Draw labelled boxes, the first on top.

    Args:
        image: (H, W, 3) RGB.
        xyxy: (N, 4) boxes in pixels.
        classes: (N,) indices into `names`, or IGNORE.
        names: The class names.
        scores: (N,) confidences to show after the names.

    Returns:
        An annotated copy of `image`.
    """
    annotated = image.copy()
    height, width = annotated.shape[:2]
    line_width, font_size = max(1, round((height + width) / 600)), max(11, round((height + width) / 85))
    indices = np.asarray(classes, int).tolist()
    corners = np.asarray(xyxy).round().astype(int).tolist()
    score_texts = [""] * len(indices) if scores is None else [f"{score:.2f}" for score in np.asarray(scores)]
    rows = list(zip(corners, indices, score_texts, strict=True))
    for (left, top, right, bottom), index, score_text in reversed(rows):
        colour = get_class_colour(index)
        cv2.rectangle(annotated, (left, top), (right, bottom), colour, line_width)
        name = "ignored" if index == IGNORE else names[index]
        name = name if name and _find_font_file(name) else f"class {index}"
        label = np.hstack([_render_text(text, font_size, colour) for text in (name, score_text) if text])
        label = label[:height, :width]
        x = min(max(left, 0), width - label.shape[1])
        y = min(max(top - label.shape[0], 0), height - label.shape[0])
        annotated[y : y + label.shape[0], x : x + label.shape[1]] = label
    return annotated


@lru_cache(4096)
def _render_text(text: str, font_size: int, background: tuple[int, ...]) -> NDArray[np.uint8]:
    font = ImageFont.truetype(_find_font_file(text), font_size)
    image = Image.new("RGB", (round(font.getlength(text)) + 4, round(1.3 * font_size)), background)
    ImageDraw.Draw(image).text((2, font_size), text, "black", font, anchor="ls")
    return np.asarray(image)


@cache
def _find_font_file(text: str) -> str:
    """Return a font with every glyph of `text`, preferring Matplotlib's DejaVu Sans, or "" if there is none."""
    from matplotlib import get_data_path

    bundled = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    if text.isascii():
        return bundled if text.isprintable() else ""
    from matplotlib.font_manager import fontManager, get_font

    installed = sorted({font.fname for font in fontManager.ttflist if not font.name.startswith("Last Resort")})
    for file in [bundled, *installed]:
        if all(get_font(file).get_char_index(ord(character)) for character in text):
            return file
    return ""
