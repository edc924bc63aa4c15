"""Unity Perception: SOLO's sequence.N/stepM.frame_data.json, and the captures_N.json files that preceded it."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from yolonsa.datasets.io.path_matching import normalise_path
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, MAX_LABEL_BYTES, read_json
from yolonsa.datasets.readers.base import (
    MALFORMED_DATA_ERRORS,
    UNSTATED_SIZE,
    Annotation,
    Label,
    Reader,
    ReadLog,
    convert_xywh_to_xyxy,
    create_row,
    is_mostly_hidden,
)
from yolonsa.errors import YolonsaError

_LEGACY_NAME = re.compile(r"captures_\d+\.json")


class _Capture(NamedTuple):
    size: tuple[float, float]
    boxes: list[Any] | None  # None if the camera has no 2D box labeler
    visible_fractions: dict[Any, Any]  # by instance id


class SoloReader(Reader):
    """An entry is an output directory."""

    @cached_property
    def _labels(self) -> dict[str, Label]:
        return {}

    def list_images(self, entry: str) -> list[str]:
        """Return the colour images that the frame files name."""
        directory, images = self.resolve_path(entry), []
        self.entry_directories.add(str(directory))
        for file in self.inventory.list_files(directory, (".json",)):
            is_legacy = bool(_LEGACY_NAME.fullmatch(os.path.basename(file)))
            if is_legacy or file.lower().endswith("frame_data.json"):
                for image, capture in _read_captures(self.claim_file(file), is_legacy).items():
                    images.append(image)
                    if capture.boxes is not None:  # a SOLO frame is parsed again on demand, which saves memory
                        self._labels[image] = Label(self, file, capture if is_legacy else None)
        return images

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Return the labels of the cameras that have a 2D box labeler."""
        return [(image, self._labels[image]) for image in images if image in self._labels]

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Convert the 2D boxes. With an occlusion labeler, a mostly hidden object is an ignore region."""
        capture, rows = label.content or _read_captures(label.file, is_legacy=False)[image], []
        for number, box in enumerate(capture.boxes or [], 1):
            try:
                name = box["labelName"] if "labelName" in box else box["label_name"]
                xywh = (
                    (box["x"], box["y"], box["width"], box["height"])
                    if "x" in box
                    else box["origin"] + box["dimension"]
                )
                is_hidden = is_mostly_hidden(float(capture.visible_fractions.get(box.get("instanceId"), 1)), log)
                rows.append(create_row(str(name), convert_xywh_to_xyxy(*xywh), is_hidden))
            except MALFORMED_DATA_ERRORS:
                log.report(f"{label.file}: box {number} needs a labelName, and two numbers in origin and dimension.")
        return Annotation(rows, capture.size)


def _read_captures(file: str, is_legacy: bool) -> dict[str, _Capture]:
    """Return the captures in `file` by image path."""
    content = read_json(file, MAX_INDEX_BYTES if is_legacy else MAX_LABEL_BYTES)
    # The paths in Dataset*/captures_N.json start from the parent of its directory.
    directories = [os.path.dirname(file), *[os.path.dirname(os.path.dirname(file))] * is_legacy]
    captures = {}
    try:
        for name, capture in _iterate_legacy_captures(content) if is_legacy else _iterate_solo_captures(content):
            paths = [os.path.abspath(os.path.join(directory, normalise_path(name))) for directory in directories]
            captures[next(filter(os.path.isfile, paths[:-1]), paths[-1])] = capture
    except MALFORMED_DATA_ERRORS as error:
        raise YolonsaError(f"{file}: not Unity Perception output ({error!r}). It needs a list of captures.") from error
    return captures


def _iterate_solo_captures(content: dict[str, Any]) -> Iterator[tuple[str, _Capture]]:
    for capture in content["captures"]:
        if capture["@type"].endswith(".RGBCamera") and capture.get("filename"):
            labelers = _filter_by_type(capture.get("annotations"), ".BoundingBox2DAnnotation")
            boxes = [box for labeler in labelers for box in labeler.get("values") or []]
            visible_fractions = {
                value["instanceId"]: value["percentVisible"]
                for metric in _filter_by_type(content.get("metrics"), ".OcclusionMetric")
                if metric.get("sensorId") in (capture.get("id"), "", None)
                for value in metric.get("values") or []
            }
            width, height = map(float, capture.get("dimension") or UNSTATED_SIZE)
            yield capture["filename"], _Capture((height, width), boxes if labelers else None, visible_fractions)


def _iterate_legacy_captures(content: dict[str, Any]) -> Iterator[tuple[str, _Capture]]:
    for capture in content["captures"]:
        if capture.get("filename") and capture.get("sensor", {}).get("modality", "camera") == "camera":
            values = [item.get("values") for item in capture.get("annotations") or [] if not item.get("filename")]
            labelers = [items for items in values if items is not None and all("width" in item for item in items)]
            boxes = [box for items in labelers for box in items]
            yield capture["filename"], _Capture(UNSTATED_SIZE, boxes if labelers else None, {})


def _filter_by_type(items: list[dict[str, Any]] | None, suffix: str) -> list[dict[str, Any]]:
    return [item for item in items or [] if item.get("@type", "").endswith(suffix)]
