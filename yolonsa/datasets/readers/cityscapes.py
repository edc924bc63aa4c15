"""Cityscapes, clear, foggy or rainy. Boxes are measured on the instance masks, as the published figures' were."""

import os

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.array_cache import load_or_compute_array
from yolonsa.datasets.io.images import verify_image
from yolonsa.datasets.readers.base import Annotation, Label, Reader, ReadLog, create_row
from yolonsa.errors import YolonsaError

CLASSES = dict(
    enumerate(["person", "rider", "car", "truck", "bus", "caravan", "trailer", "train", "motorcycle", "bicycle"], 24)
)
_CLASS_NAMES = tuple(CLASSES.values())
_INSTANCE_ID_BASE = 1000  # an instance is its class id times this, plus its number; a bare class id is a group


class CityscapesReader(Reader):
    """An entry is a split name."""

    LISTS_ALL_CLASSES = True

    def list_images(self, entry: str) -> list[str]:
        """Return the images of the split whose names contain `variant`."""
        images = self.list_directory_images(self.resolve_path(f"{self.config.images or 'leftImg8bit'}/{entry}"))
        return [image for image in images if self.config.variant in os.path.basename(image)]

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Match instance masks by frame id."""
        files = self.inventory.list_files(self.root / "gtFine", ("_gtfine_instanceids.png",))
        masks = {_get_frame_id(file): file for file in files}
        return [(image, Label(self, masks[key])) for image in images if (key := _get_frame_id(image)) in masks]

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Measure the instances. A group is an ignore region."""
        boxes = load_or_compute_array("cityscapes-1", [label.file], lambda: _compute_instance_boxes(label.file))
        rows = [
            create_row(name, corners, value < _INSTANCE_ID_BASE)
            for value, *corners in boxes.tolist()
            if (name := CLASSES.get(int(value // _INSTANCE_ID_BASE or value)))
        ]
        return Annotation(rows, None, _CLASS_NAMES)


def _get_frame_id(path: str) -> str:
    """Return the city, sequence and frame, which an image shares with its mask in every weather."""
    return os.path.basename(path).split("_leftImg8bit")[0].split("_gtFine")[0]


def _compute_instance_boxes(file: str) -> NDArray[np.float64]:
    """Return (N, 5): each mask value and its box in fractions, computed from the ends of horizontal runs."""
    verify_image(file)
    mask = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)
    if mask is None or mask.ndim != 2 or mask.dtype != np.uint16:
        raise YolonsaError(f"{file}: an instance mask is a 16-bit grey PNG. Restore it from the gtFine archive.")
    change = np.pad(mask[:, 1:] != mask[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    y, x = np.divmod(np.flatnonzero(change[:, 1:] | change[:, :-1]), mask.shape[1])
    values, (height, width) = mask[y, x], mask.shape
    points = {value: (x[values == value], y[values == value]) for value in np.unique(values).tolist()}
    boxes = [(value, xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) for value, (xs, ys) in points.items()]
    return np.array(boxes) / (1, width, height, width, height)
