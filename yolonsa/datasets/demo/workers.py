"""The demo's workers and their protective equipment."""

from dataclasses import dataclass
from math import cos, sin
from random import Random

from yolonsa.datasets.demo.scenery import Colour, Painter, Point, sample_colour, scale_brightness

CLASS_NAMES = ["head", "helmet", "welding mask", "ear protection", "chest", "high-visibility vest", "person"]
HEAD, HELMET, MASK, EARS, CHEST, VEST, PERSON = range(len(CLASS_NAMES))

_HELMET_COLOURS = [
    (250, 205, 30),
    (250, 205, 30),
    (245, 245, 240),
    (245, 245, 240),
    (245, 125, 25),
    (35, 100, 210),
    (210, 40, 35),
]
_DARK_COLOUR = (38, 36, 40)


@dataclass
class Worker:
    """One figure. A part's instance id is `first_instance_id` plus its class; `unit` is 1% of the height."""

    painter: Painter
    rng: Random
    hip: Point
    unit: float
    first_instance_id: int
    is_dusk: bool

    def draw(self) -> None:
        """Sample a pose, clothing and equipment, and draw them."""
        rng = self.rng
        self.lean, self.facing = rng.gauss(0, 0.14), rng.uniform(-1, 1)
        self.half_width = rng.uniform(11.5, 14.5) * (1 - 0.2 * abs(self.facing))
        self.skin = scale_brightness((235, 180, 145), rng.uniform(0.45, 1.05))
        self.shirt = (
            sample_colour(rng, (0.3, 0.7), (0.2, 0.7), (0.3, 0.6))
            if self.is_dusk
            else sample_colour(rng, (0, 1), (0, 0.7), (0.2, 0.95))
        )
        self._draw_legs()
        self._draw_torso(has_vest=rng.random() < 0.55)
        self._draw_arms()
        self._draw_head(rng.choices([HEAD, HELMET, MASK], [0.3, 0.5, 0.2])[0])

    def _create_painter(self, index: int) -> Painter:
        return Painter(self.painter.canvas, self.first_instance_id + index)

    def _locate_body_point(self, right: float, up: float) -> Point:
        """A point of the upper body, which leans about the hip."""
        x, y = right * cos(self.lean) + up * sin(self.lean), right * sin(self.lean) - up * cos(self.lean)
        return self.hip[0] + x * self.unit, self.hip[1] + y * self.unit

    def _draw_limb(self, start: Point, angle: float, length: float, width: float, colour: Colour) -> Point:
        """Draw at `angle` from straight down, and return the far end."""
        end = (start[0] + sin(angle) * length * self.unit, start[1] + cos(angle) * length * self.unit)
        self._create_painter(PERSON).draw_line(start, end, width * self.unit, scale_brightness(colour, 0.78))
        highlight_offset = 0.12 * width * self.unit
        self._create_painter(PERSON).draw_line(
            (start[0] - highlight_offset, start[1]),
            (end[0] - highlight_offset, end[1]),
            0.6 * width * self.unit,
            colour,
        )
        return end

    def _draw_legs(self) -> None:
        rng = self.rng
        trousers = sample_colour(rng, rng.choice([(0.57, 0.66), (0.05, 0.3)]), (0.1, 0.6), (0.15, 0.6))
        crouch = rng.choice([0, 0, 0, rng.uniform(0.5, 1.2)]) * (1 if self.facing > 0 else -1)
        for side in (-1, 1):
            angle = side * rng.uniform(0, 0.35) + crouch
            knee = self._draw_limb(
                self._locate_body_point(side * 0.45 * self.half_width, -2), angle, 20, 10.5, trousers
            )
            ankle = self._draw_limb(knee, angle - 1.4 * crouch - side * rng.uniform(0, 0.3), 19, 8.5, trousers)
            self._create_painter(PERSON).draw_line(
                ankle, (ankle[0] + 6 * self.facing * self.unit, ankle[1] + self.unit), 7 * self.unit, _DARK_COLOUR
            )

    def _draw_torso(self, has_vest: bool) -> None:
        rng, half_width, painter = self.rng, self.half_width, self._create_painter(VEST if has_vest else CHEST)
        cloth = (
            sample_colour(rng, rng.choice([(0.04, 0.08), (0.16, 0.23)]), (0.75, 1), (0.85, 1))
            if has_vest
            else self.shirt
        )
        outline = [
            (-0.9 * half_width, -1),
            (-half_width, 29),
            (-0.6 * half_width, 33),
            (0.6 * half_width, 33),
            (half_width, 29),
            (0.9 * half_width, -1),
        ]
        painter.draw_polygon([self._locate_body_point(*point) for point in outline], cloth)
        painter.draw_polygon(
            [self._locate_body_point(*point) for point in [*outline[3:], (0.55 * half_width, -1)]],
            scale_brightness(cloth, 0.85),
        )
        middle = 3 * self.facing
        if has_vest:
            silver, width = scale_brightness((215, 220, 220), rng.uniform(0.8, 1.1)), rng.uniform(1.8, 2.8) * self.unit
            for up in rng.choice([(6, 13), (9,), (7, 16)]):
                painter.draw_line(
                    self._locate_body_point(-0.85 * half_width, up),
                    self._locate_body_point(0.85 * half_width, up),
                    width,
                    silver,
                )
            for side in rng.choice([(-1, 1), (-1, 1), ()]):
                painter.draw_line(
                    self._locate_body_point(side * 0.5 * half_width, 12),
                    self._locate_body_point(side * 0.55 * half_width, 32),
                    width,
                    silver,
                )
            painter.draw_polygon(
                [self._locate_body_point(-4, 33), self._locate_body_point(4, 33), self._locate_body_point(middle, 21)],
                self.shirt,
            )
        elif rng.random() < 0.5:
            painter.draw_rectangle(
                *self._locate_body_point(middle - 8, 24),
                *self._locate_body_point(middle - 3, 19),
                scale_brightness(cloth, 0.7),
            )
        painter.draw_line(
            self._locate_body_point(middle, 0),
            self._locate_body_point(middle, 22),
            0.7 * self.unit,
            scale_brightness(cloth, 0.6),
        )

    def _draw_arms(self) -> None:
        rng = self.rng
        forearm = rng.choice([self.shirt, self.shirt, self.skin])
        for side in (-1, 1):
            angle = side * rng.choice([rng.uniform(0.05, 0.4), rng.uniform(0.1, 0.6), rng.uniform(0.6, 1.9)])
            elbow = self._draw_limb(
                self._locate_body_point(side * (self.half_width + 1), 28), angle, 15, 7.5, self.shirt
            )
            hand = self._draw_limb(elbow, angle + side * rng.uniform(-1.4, 1), 14, 6, forearm)
            self._create_painter(PERSON).draw_ellipse(hand, (3.4 * self.unit, 3.4 * self.unit), self.skin)

    def _draw_head(self, cover: int) -> None:
        rng, facing = self.rng, self.facing
        radius = rng.uniform(8, 10.5) * self.unit
        x, y = self._locate_body_point(2 * facing, 34 + radius / self.unit)

        def locate_point(right: float, down: float) -> Point:
            return x + right * radius, y + down * radius

        self._create_painter(PERSON).draw_line(
            self._locate_body_point(0, 33), (x, y), 6 * self.unit, scale_brightness(self.skin, 0.8)
        )
        painter = self._create_painter(HEAD if cover == HEAD else PERSON)
        painter.draw_ellipse(
            locate_point(-0.08 * facing, -0.15),
            (0.95 * radius, 0.95 * radius),
            sample_colour(rng, (0.03, 0.12), (0.1, 0.7), (0.08, 0.5)),
        )
        painter.draw_ellipse(locate_point(0.15 * facing, 0.22), (0.8 * radius, 0.85 * radius), self.skin)
        for side in (-1, 1):
            painter.draw_ellipse(
                locate_point(0.35 * facing + 0.3 * side, 0.15), (0.09 * radius, 0.09 * radius), _DARK_COLOUR
            )
        painter.draw_line(
            locate_point(0.35 * facing - 0.2, 0.65),
            locate_point(0.35 * facing + 0.2, 0.65),
            0.08 * radius,
            scale_brightness(self.skin, 0.6),
        )
        if cover == HELMET:
            painter, shell, brim = (
                self._create_painter(HELMET),
                scale_brightness(rng.choice(_HELMET_COLOURS), rng.uniform(0.85, 1.05)),
                0.25 * facing,
            )
            painter.draw_ellipse(
                locate_point(0, -0.15), (1.1 * radius, rng.uniform(1.1, 1.3) * radius), shell, (180, 360)
            )
            painter.draw_ellipse(
                locate_point(0, -0.15),
                (0.95 * radius, radius),
                scale_brightness(shell, 0.85),
                (300, 360),
                0.25 * radius,
            )
            painter.draw_ellipse(locate_point(brim, -0.12), (1.3 * radius, 0.17 * radius), scale_brightness(shell, 0.8))
            painter.draw_ellipse(locate_point(-0.4, -0.85), (0.2 * radius, 0.13 * radius), (255, 255, 250))
        elif cover == MASK:
            painter, front = self._create_painter(MASK), 0.25 * facing
            outline = [
                (-0.7, -1.2),
                (0.7, -1.2),
                (1.1, -0.6),
                (1.05, 0.8),
                (0.5, 1.45),
                (-0.5, 1.45),
                (-1.05, 0.8),
                (-1.1, -0.6),
            ]
            painter.draw_polygon(
                [locate_point(right + front, down) for right, down in outline],
                sample_colour(rng, (0, 1), (0, 0.5), (0.15, 0.4)),
            )
            painter.draw_rectangle(
                *locate_point(2 * front - 0.6, -0.4), *locate_point(2 * front + 0.6, 0.3), (175, 175, 180)
            )
            painter.draw_rectangle(
                *locate_point(2 * front - 0.48, -0.28), *locate_point(2 * front + 0.48, 0.18), (25, 110, 85)
            )
        if cover != MASK and rng.random() < (0.5 if cover == HEAD else 0.2):
            painter, cups = (
                self._create_painter(EARS),
                sample_colour(rng, rng.choice([(-0.02, 0.02), (0.13, 0.4)]), (0.7, 1), (0.7, 1)),
            )
            painter.draw_ellipse(
                locate_point(0, 0.1), (1.1 * radius, 1.25 * radius), _DARK_COLOUR, (180, 360), 0.2 * radius
            )
            for side in (-1, 1):
                painter.draw_ellipse(locate_point(0.95 * side, 0.3), (0.4 * radius, 0.6 * radius), _DARK_COLOUR)
                painter.draw_ellipse(locate_point(1.1 * side, 0.3), (0.36 * radius, 0.52 * radius), cups)
