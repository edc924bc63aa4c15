"""YOLO text labels: one file per image, with a class id and a box or polygon in fractions on each line."""

import os
from functools import cached_property
from math import isfinite

from yolonsa.datasets.io.text import read_text
from yolonsa.datasets.labels.marks import is_marked_yolo_text
from yolonsa.datasets.readers.base import Annotation, BoxRow, Label, LabelStatus, Reader, ReadLog
from yolonsa.datasets.readers.class_lists import ClassListResolver
from yolonsa.errors import YolonsaError

MAX_FRACTION = 2.0  # a box may overhang its image; a larger value is in pixels
_POLYGON_REASON = "polygons or rotated boxes replaced by their enclosing box"
_POSE_REASON = "polygons resemble a box with keypoints"


class YoloReader(Reader):
    """An entry is a directory of images or a list file."""

    LISTS_ALL_CLASSES = True
    CHECKS_UNUSED_ANNOTATIONS = True

    @cached_property
    def _class_lists(self) -> ClassListResolver:
        return ClassListResolver(self)

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Match text files by name."""
        return self.match_label_files(images, ".txt")

    def get_status(self, label: Label) -> LabelStatus:
        """Detect empty files, and files that `label` wrote."""
        try:
            text = read_text(label.file)
        except YolonsaError:  # reported by `read_annotation`
            return LabelStatus.COMPLETE
        if is_marked_yolo_text(text):
            return LabelStatus.PREDICTED
        return LabelStatus.COMPLETE if text.strip() else LabelStatus.EMPTY

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Parse the rows, with the class list of the file's directory."""
        names = self._class_lists.get_names(label.file.rpartition(os.sep)[0], image.rpartition(os.sep)[0])
        rows: list[BoxRow] = []
        for number, line in enumerate(read_text(label.file).splitlines(), 1):
            try:  # the usual row, at half the cost of `_parse_row`
                class_id, *values = line.split()
                x, y, width, height = map(float, values)
                if 0 <= x <= 1 and 0 <= y <= 1 and 0 <= width <= 1 and 0 <= height <= 1 and class_id.isdigit():
                    rows.append(
                        (names[int(class_id)], x - width / 2, y - height / 2, x + width / 2, y + height / 2, False)
                    )
                    continue
            except ValueError, IndexError:
                pass
            try:
                if (line := line.strip()) and line[0] != "#":
                    rows.append(_parse_row(line, names, log))
            except ValueError as error:
                log.report(f"{label.file}:{number}: {error}")
        return Annotation(rows, None, names)

    def validate_split(self, log: ReadLog) -> None:
        """Refuse keypoints without visibility flags, which a single row cannot tell from a polygon."""
        if 2 * log.counts.pop(_POSE_REASON, 0) > log.counts[_POLYGON_REASON]:
            log.report(f"The rows in {self.root} are boxes followed by keypoints. Export the boxes alone.")


def _parse_row(line: str, names: tuple[str, ...], log: ReadLog) -> BoxRow:
    """Parse a class id, then a box or a polygon, then an optional confidence."""
    try:
        class_id, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"'{line[:60]}' should be numbers between spaces, such as '0 0.5 0.5 0.2 0.1'.") from None
    if len(values) < 4:
        raise ValueError(f"a row needs 5 numbers (class, centre x, centre y, width, height), not {len(values) + 1}.")
    if not isfinite(class_id + sum(values)):
        raise ValueError("a value is NaN or infinite. Correct or remove the row.")
    if not (0 <= class_id < len(names) and class_id.is_integer()):
        raise ValueError(f"class id {class_id:g} is not among the {len(names)} classes (0 to {len(names) - 1}).")
    x, y, width, height = box = values[:4]
    if max(box) > MAX_FRACTION or min(box) < -1:
        raise ValueError("the coordinates look like pixels. Divide them by the image's width and height.")
    if len(values) > 4 and (points := _parse_extra_columns(line, values, log)):
        xs, ys = points[::2], points[1::2]
        return names[int(class_id)], min(xs), min(ys), max(xs), max(ys), False
    if width < 0 or height < 0:
        raise ValueError("the width or height is negative. Correct or remove the row.")
    return names[int(class_id)], x - width / 2, y - height / 2, x + width / 2, y + height / 2, False


def _parse_extra_columns(line: str, values: list[float], log: ReadLog) -> list[float] | None:
    """Return the polygon in `values`, or None if they are a box and a confidence. Anything else is refused."""
    x, y, width, height, *extra = values

    def is_in_box(point_x: float, point_y: float) -> bool:
        return abs(point_x - x) <= 0.55 * width and abs(point_y - y) <= 0.55 * height

    if len(extra) % 3 == 0 and set(flags := extra[2::3]) <= {0, 1, 2}:
        keypoints = zip(extra[::3], extra[1::3], flags, strict=True)
        if 2 in flags or all(not flag or is_in_box(*point) for *point, flag in keypoints):
            raise ValueError("the row is a box followed by keypoints, which is not supported. Export the boxes alone.")
    ends_in_id = len(extra) == 2 and line.split()[-1].isdigit() and extra[-1] >= 1
    points = values[: len(values) // 2 * 2]
    if ends_in_id or max(points) > MAX_FRACTION or min(points) < -1 or (len(values) % 2 and not 0 < values[-1] <= 1):
        raise ValueError(
            f"the extra columns ({' '.join(line.split()[5:])[:40]}) are neither a confidence nor a polygon. Rotation "
            "angles and track ids are not supported: export axis-aligned boxes, or four corners."
        )
    if len(values) % 2:
        log.counts["rows end in an extra column, read as a confidence and not used"] += 1
    if len(points) == 4:
        return None
    log.counts[_POLYGON_REASON] += 1
    keypoints_are_inside = all(
        is_in_box(*point) for point in zip(points[4::2], points[5::2], strict=True) if any(point)
    )
    if keypoints_are_inside and not is_in_box(width, height):
        log.counts[_POSE_REASON] += 1
    return points
