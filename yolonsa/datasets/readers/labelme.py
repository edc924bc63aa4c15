"""labelme: one JSON file of shapes per image."""

import re
from collections import defaultdict
from math import dist
from typing import Any

from yolonsa.class_names import normalise_name
from yolonsa.datasets.io.text import read_head, read_json
from yolonsa.datasets.readers.base import (
    MALFORMED_DATA_ERRORS,
    Annotation,
    Label,
    LabelStatus,
    Reader,
    ReadLog,
    create_row,
)
from yolonsa.errors import YolonsaError

MAX_FILE_BYTES = 2**28  # a file embeds its image by default
_AREA_SHAPES = ("rectangle", "polygon", "mask", "rotation", "oriented_rectangle")
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NO_SHAPES = re.compile(r'"shapes"\s*:\s*\[\s*\]')


class LabelmeReader(Reader):
    """An entry is a directory of images or a list file."""

    IGNORED = ("__ignore__",)
    CHECKS_UNUSED_ANNOTATIONS = True

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Match JSON files by name."""
        return self.match_label_files(images, ".json")

    def get_status(self, label: Label) -> LabelStatus:
        """Detect an empty list of shapes."""
        return LabelStatus.EMPTY if _NO_SHAPES.search(read_head(label.file)) else LabelStatus.COMPLETE

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Return the box around each shape. Polygons with one label and `group_id` are parts of one object."""
        content = read_json(label.file, MAX_FILE_BYTES)
        try:
            shapes = list(content["shapes"])
            size = float(content.get("imageHeight") or 0), float(content.get("imageWidth") or 0)
        except MALFORMED_DATA_ERRORS as error:
            raise YolonsaError(f"{label.file}: not a labelme file ({error!r}). It needs a list of shapes.") from error
        objects = defaultdict(list)
        for number, shape in enumerate(shapes, 1):
            try:
                shape_type = normalise_name(shape.get("shape_type") or "polygon")
                if shape_type in _SHAPES_WITHOUT_AREA and shape.get("group_id") is not None:
                    log.counts["keypoints and lines of grouped objects not used"] += 1
                elif shape_type not in (*_AREA_SHAPES, "circle"):
                    log.report(f"{label.file}: shape {number} is a {shape_type}, which is not supported. Draw a box.")
                else:
                    is_part = shape_type in ("polygon", "mask") and shape.get("group_id") is not None
                    row = create_row(str(shape["label"]), _compute_corners(shape_type, shape["points"]))
                    objects[row[0], f"group {shape['group_id']}" if is_part else number].append(row[1:5])
            except MALFORMED_DATA_ERRORS:
                log.report(f"{label.file}: shape {number} needs a label, and points that are pairs of numbers.")
        rows = []
        for (name, _), parts in objects.items():
            lefts, tops, rights, bottoms = zip(*parts, strict=True)
            rows.append(create_row(name, (min(lefts), min(tops), max(rights), max(bottoms))))
        return Annotation(rows, size)


def _compute_corners(shape_type: str, points: list[Any]) -> tuple[float, float, float, float]:
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if shape_type == "circle":  # the centre, then a point on the circumference
        radius = dist(*zip(xs, ys, strict=True))
        return xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius
    return min(xs), min(ys), max(xs), max(ys)
