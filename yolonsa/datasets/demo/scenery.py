"""The demo's backgrounds and cameras: a clean daylight render, and a cheap camera on a site at dusk."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

WIDTH, HEIGHT = 320, 192
SUPERSAMPLING = 2  # scenes are drawn larger and downsampled for anti-aliasing

Colour = Sequence[float]
Point = tuple[float, float]


@dataclass
class Painter:
    """Draws on an RGBA canvas whose fourth channel holds the `instance_id` of whatever is visible at each pixel."""

    canvas: NDArray[np.uint8]
    instance_id: int = 0

    def draw_polygon(self, points: Sequence[Point], colour: Colour) -> None:
        """Fill a polygon. All coordinates are in output pixels."""
        cv2.fillPoly(
            self.canvas, [np.array([_to_canvas_pixel(point) for point in points])], (*colour, self.instance_id)
        )

    def draw_rectangle(self, left: float, top: float, right: float, bottom: float, colour: Colour) -> None:
        """Fill an axis-aligned rectangle."""
        cv2.rectangle(
            self.canvas,
            _to_canvas_pixel((left, top)),
            _to_canvas_pixel((right, bottom)),
            (*colour, self.instance_id),
            cv2.FILLED,
        )

    def draw_line(self, start: Point, end: Point, width: float, colour: Colour) -> None:
        """Draw a segment that is `width` pixels thick."""
        cv2.line(
            self.canvas,
            _to_canvas_pixel(start),
            _to_canvas_pixel(end),
            (*colour, self.instance_id),
            max(1, round(width * SUPERSAMPLING)),
        )

    def draw_ellipse(
        self, centre: Point, radii: Point, colour: Colour, arc: Point = (0, 360), width: float = 0
    ) -> None:
        """Draw the `arc` (degrees) of an ellipse: filled, or outlined if `width` is positive."""
        thickness = max(1, round(width * SUPERSAMPLING)) if width else cv2.FILLED
        cv2.ellipse(
            self.canvas,
            _to_canvas_pixel(centre),
            _to_canvas_pixel(radii),
            0,
            *arc,
            (*colour, self.instance_id),
            thickness,
        )


def _to_canvas_pixel(point: Point) -> tuple[int, int]:
    return round(point[0] * SUPERSAMPLING), round(point[1] * SUPERSAMPLING)


def sample_colour(rng: Random, hue: Point, saturation: Point, value: Point) -> Colour:
    """Return an RGB colour drawn uniformly from HSV ranges in [0, 1]."""
    return [
        255 * channel for channel in hsv_to_rgb(rng.uniform(*hue) % 1, rng.uniform(*saturation), rng.uniform(*value))
    ]


def scale_brightness(colour: Colour, gain: float) -> Colour:
    """Multiply each channel by `gain`, clipped to 255."""
    return [min(255, channel * gain) for channel in colour]


def draw_background(rng: Random, is_dusk: bool) -> Painter:
    """Return a painter whose canvas has the sky, buildings, ground and props."""
    horizon = rng.uniform(0.35, 0.7) * HEIGHT
    if is_dusk:
        sky = [
            sample_colour(rng, (0.62, 0.75), (0.5, 0.8), (0.2, 0.4)),
            sample_colour(rng, (-0.04, 0.08), (0.6, 0.9), (0.7, 1)),
        ]
        ground = sample_colour(rng, (0.04, 0.12), (0.3, 0.6), (0.25, 0.5))
    else:
        sky = [
            sample_colour(rng, (0.54, 0.62), (0.05, 0.6), (0.8, 1)),
            sample_colour(rng, (0.1, 0.6), (0, 0.15), (0.85, 1)),
        ]
        ground = sample_colour(rng, (0.06, 0.32), (0, 0.4), (0.45, 0.85))
    rows = np.linspace(0, HEIGHT / horizon, HEIGHT * SUPERSAMPLING).clip(0, 1)[:, None, None]
    column = np.pad((1 - rows) * sky[0] + rows * sky[1], ((0, 0), (0, 0), (0, 1))).astype(np.uint8)
    painter = Painter(cv2.repeat(column, 1, WIDTH * SUPERSAMPLING))
    for _ in range(rng.randint(3, 7)):
        _draw_building(painter, rng, horizon, is_dusk)
    painter.draw_rectangle(0, horizon, WIDTH, HEIGHT, ground)
    for _ in range(rng.randint(10, 25) * (3 if is_dusk else 1)):
        centre = (rng.uniform(0, WIDTH), rng.uniform(horizon + 4, HEIGHT))
        painter.draw_ellipse(
            centre,
            (rng.uniform(2, 26), rng.uniform(1, 4)),
            scale_brightness(ground, 1 + rng.uniform(-0.15, 0.15) * (1 + 3 * is_dusk)),
        )
    for _ in range(rng.randint(0, 1) + is_dusk):
        _draw_scaffold(painter, rng, horizon)
    for base_y in sorted(rng.uniform(horizon + 2, HEIGHT) for _ in range(rng.randint(3, 8))):
        draw_prop(painter, rng, base_y)
    return painter


def _draw_building(painter: Painter, rng: Random, horizon: float, is_dusk: bool) -> None:
    left, width, top = rng.uniform(-40, WIDTH), rng.uniform(35, 130), horizon * rng.uniform(-0.3, 0.8)
    wall = (
        sample_colour(rng, (-0.03, 0.1), (0.3, 0.7), (0.2, 0.55))
        if is_dusk
        else sample_colour(rng, (0, 1), (0, 0.3), (0.4, 0.95))
    )
    painter.draw_rectangle(left, top, left + width, horizon, wall)
    painter.draw_rectangle(left + 0.85 * width, top, left + width, horizon, scale_brightness(wall, 0.8))
    if is_dusk:  # courses of brick
        for y in np.arange(top, horizon, rng.uniform(4, 7)):
            painter.draw_line((left, y), (left + width, y), 1, scale_brightness(wall, 1.6))
    step, glass = rng.uniform(12, 26), sample_colour(rng, (0.5, 0.65), (0.1, 0.5), (0.2, 0.8))
    for y in np.arange(top + 5, horizon - step, step):
        for x in np.arange(left + 4, left + 0.85 * width - 0.6 * step, step):
            is_lit = is_dusk and rng.random() < 0.4
            painter.draw_rectangle(
                x,
                y,
                x + 0.55 * step,
                y + 0.55 * step,
                (255, 225, 130) if is_lit else scale_brightness(glass, 1 - 0.6 * is_dusk),
            )


def _draw_scaffold(painter: Painter, rng: Random, horizon: float) -> None:
    left, bay, steel = (
        rng.uniform(-30, WIDTH - 30),
        rng.uniform(18, 34),
        sample_colour(rng, (0, 0.17), (0, 0.9), (0.3, 0.9)),
    )
    levels = rng.randint(2, 5)
    for x in left + bay * np.arange(rng.randint(1, 3)):
        for y in horizon + 6 - bay * np.arange(levels):
            corners = [(x, y), (x, y - bay), (x + bay, y - bay), (x + bay, y), (x, y - bay)]
            for start, end in pairwise(corners):
                painter.draw_line(start, end, 1.3, steel)


def draw_prop(painter: Painter, rng: Random, base_y: float) -> None:
    """Draw a cone, drum, barrier, bush or crate. Some have vest colours, so colour does not identify a class."""
    x, size, kind = rng.uniform(0, WIDTH), rng.uniform(0.1, 0.2) * base_y, rng.randrange(5)
    colour, white = sample_colour(rng, rng.choice([(0, 0.2), (0, 1)]), (0.3, 1), (0.5, 1)), (240, 240, 235)
    if kind == 0:
        painter.draw_polygon([(x, base_y - size), (x + 0.35 * size, base_y), (x - 0.35 * size, base_y)], (250, 105, 25))
        painter.draw_rectangle(x - 0.16 * size, base_y - 0.52 * size, x + 0.16 * size, base_y - 0.38 * size, white)
        painter.draw_line((x - 0.45 * size, base_y), (x + 0.45 * size, base_y), 0.08 * size, (50, 45, 45))
    elif kind == 1:
        painter.draw_rectangle(x, base_y - 1.2 * size, x + 0.8 * size, base_y, colour)
        painter.draw_ellipse(
            (x + 0.4 * size, base_y - 1.2 * size), (0.4 * size, 0.1 * size), scale_brightness(colour, 0.7)
        )
        for y in (base_y - 0.4 * size, base_y - 0.8 * size):
            painter.draw_line((x, y), (x + 0.8 * size, y), 1, scale_brightness(colour, 0.6))
    elif kind == 2:
        for post in (x + 0.2 * size, x + 2.2 * size):
            painter.draw_line((post, base_y), (post, base_y - size), 0.1 * size, (70, 70, 75))
        for stripe in range(6):
            start = x + 0.4 * size * stripe
            painter.draw_rectangle(
                start, base_y - size, start + 0.4 * size, base_y - 0.7 * size, white if stripe % 2 else colour
            )
    elif kind == 3:
        for _ in range(7):
            centre = (x + rng.uniform(-0.6, 0.6) * size, base_y - rng.uniform(0.3, 1) * size)
            painter.draw_ellipse(
                centre, (0.45 * size, 0.4 * size), sample_colour(rng, (0.2, 0.35), (0.4, 0.8), (0.25, 0.6))
            )
    else:
        wood = sample_colour(rng, (0.07, 0.11), (0.3, 0.6), (0.5, 0.85))
        painter.draw_rectangle(x, base_y - size, x + 1.3 * size, base_y, wood)
        painter.draw_line((x, base_y - size), (x + 1.3 * size, base_y), 0.1 * size, scale_brightness(wood, 0.7))
        painter.draw_line((x, base_y), (x + 1.3 * size, base_y - size), 0.1 * size, scale_brightness(wood, 0.7))


def apply_camera_effects(canvas: NDArray[np.uint8], rng: Random, is_dusk: bool) -> NDArray[np.uint8]:
    """Return (HEIGHT, WIDTH, 3) RGB pixels. Dusk adds dirt, uneven light, haze, rain, blur and sensor noise."""
    pixels = cv2.cvtColor(cv2.resize(canvas, (WIDTH, HEIGHT)), cv2.COLOR_RGBA2RGB).astype(np.float32)
    if not is_dusk:
        pixels *= 1 + rng.uniform(0.02, 0.09) * _sample_noise(rng, 40) + rng.uniform(0, 0.05) * _sample_noise(rng, 3)
        return cv2.convertScaleAbs(pixels)
    pixels *= (1 + 0.09 * _sample_noise(rng, 3) + 0.07 * _sample_noise(rng, 9)) * (
        0.85 + 0.2 * _sample_noise(rng, 64)
    ).clip(0.5, 1.3)
    lamp, haze = (
        sample_colour(rng, (0.05, 0.11), (0.25, 0.5), (0.85, 1)),
        sample_colour(rng, (0.6, 0.75), (0.3, 0.6), (0.1, 0.22)),
    )
    pixels = cv2.transform(pixels, np.column_stack([np.diag(lamp) / 255, haze]))
    slant = rng.uniform(-6, 6)
    for _ in range(rng.randint(20, 90)):
        x, y = rng.randrange(WIDTH), rng.randrange(HEIGHT)
        cv2.line(pixels, (x, y), (round(x + slant), y + rng.randint(8, 20)), (165, 155, 160))
    pixels = cv2.GaussianBlur(pixels, (5, 5), rng.uniform(0.7, 1.2)) + rng.uniform(5, 10) * _sample_noise(rng, 1)
    return pixels.clip(0, 255).astype(np.uint8)


def _sample_noise(rng: Random, grain: int) -> NDArray[np.float32]:
    left, top = rng.randrange(WIDTH), rng.randrange(2 * HEIGHT)
    return _create_noise_texture(grain)[top : top + HEIGHT, left : left + WIDTH]


@cache
def _create_noise_texture(grain: int) -> NDArray[np.float32]:
    coarse = np.random.default_rng(grain).standard_normal((3 * HEIGHT // grain, 2 * WIDTH // grain), np.float32)
    return cv2.cvtColor(cv2.resize(coarse, (2 * WIDTH, 3 * HEIGHT), interpolation=cv2.INTER_CUBIC), cv2.COLOR_GRAY2RGB)
