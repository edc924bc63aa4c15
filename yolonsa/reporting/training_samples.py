"""Contact sheets of a stage's training inputs and of NSA's weight maps."""

from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from yolonsa.boxes import Boxes
from yolonsa.files import write_atomically
from yolonsa.reporting.drawing import draw_outlines, get_class_colour

MAX_COLUMNS = 4
MAX_COLUMN_WIDTH = 400


@dataclass(frozen=True)
class SampleSheet:
    """The data of one contact sheet: a row of annotated images, then one row for each heatmap.

    Attributes:
        images: (B, 3, H, W) RGB values in [0, 1].
        boxes: The boxes to draw, in pixels.
        heatmaps: (B, h, w) values in [0, 1] for each row, blended over `images`.
    """

    images: Tensor
    boxes: Boxes
    heatmaps: list[Tensor] = field(default_factory=list)


def save_sample_sheet(sheet: SampleSheet, path: Path) -> None:
    """Write the first `MAX_COLUMNS` images of `sheet` to `path` as a JPEG, without text that could cover objects."""
    images = _draw_annotations(sheet.images, sheet.boxes)
    rows = [images, *(_blend_heatmaps(images, values) for values in sheet.heatmaps)]
    grid = np.vstack([np.hstack(row) for row in rows])
    scale = min(1, MAX_COLUMN_WIDTH * len(images) / grid.shape[1])
    grid = cv2.resize(grid, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(cv2.imencode(".jpg", grid[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes())


def _draw_annotations(images: Tensor, boxes: Boxes) -> list[NDArray[np.uint8]]:
    arrays, boxes = (images[:MAX_COLUMNS] * 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy(), boxes.to("cpu")
    return [
        draw_outlines(image, xyxy[is_object].numpy(), list(map(get_class_colour, classes[is_object].tolist())))
        for image, xyxy, classes, is_object in zip(arrays, boxes.xyxy, boxes.classes, boxes.objects, strict=False)
    ]


def _blend_heatmaps(images: list[NDArray[np.uint8]], values: Tensor) -> list[NDArray[np.uint8]]:
    row = []
    for image, levels in zip(images, (values.sqrt() * 255).byte().cpu().numpy(), strict=False):
        resized = cv2.resize(levels, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)
        heatmap = cv2.applyColorMap(resized, cv2.COLORMAP_INFERNO)
        row.append(cv2.addWeighted(image, 0.35, np.ascontiguousarray(heatmap[..., ::-1]), 0.65, 0))
    return row
