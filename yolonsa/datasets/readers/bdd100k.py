"""BDD100K's detection labels: one file per split (2018 and 2020), or one per image (the current download)."""

import os
import sys
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from yolonsa.class_names import normalise_name
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, MAX_LABEL_BYTES, read_json
from yolonsa.datasets.readers.base import MALFORMED_DATA_ERRORS, Annotation, Label, Reader, ReadLog, create_row
from yolonsa.errors import YolonsaError

_SPLIT_FILES = ("det_20/det_{}.json", "bdd100k_labels_images_{}.json")
_SIDES = ("x1", "y1", "x2", "y2")


class _Frame(NamedTuple):
    is_selected: bool  # whether its attributes satisfy `only`
    objects: list[tuple[Any, ...]]


class BddReader(Reader):
    """An entry is a split name. With `only`, the labels also select the images."""

    IGNORED = ("other person", "other vehicle", "trailer")
    SYNONYMS: ClassVar[dict[str, str]] = {"bike": "bicycle", "motor": "motorcycle", "pedestrian": "person"}

    @cached_property
    def _frames_by_file(self) -> dict[str, dict[str, _Frame]]:
        return {}

    @cached_property
    def _required_attributes(self) -> dict[str, set[str]]:
        return {key: set(map(normalise_name, values)) for key, values in self.config.only.items()}

    def list_images(self, entry: str) -> list[str]:
        """Return the images of the split that satisfy `only`."""
        parents = [self.config.images] if self.config.images else ["images/100k", "100k"]
        images = self.list_directory_images(self.resolve_path(*(f"{parent}/{entry}" for parent in parents)))
        if not self.config.only:
            return images
        if not (labels := self.find_labels(entry, images)):
            self.resolve_path(*_list_split_files(entry))
        return [image for image, label in labels if self._get_frame(label).is_selected]

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Return the labels in the split's file, or else in the per-image files."""
        file = next((str(path) for name in _list_split_files(entry) if (path := self.root / name).is_file()), None)
        if file is None:
            return self.match_label_files(images, ".json")
        if file not in self._frames_by_file:
            self._frames_by_file[file] = self._read_frames(file, is_per_image=False)
        frames = self._frames_by_file[file]
        return [
            (image, Label(self, file, frames[key])) for image in images if (key := os.path.basename(image)) in frames
        ]

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Convert the 2D boxes. A crowd is an ignore region."""
        rows = []
        for item in self._get_frame(label).objects:
            try:
                name, is_crowd, *corners = item
                rows.append(create_row(name, corners, is_crowd))
            except MALFORMED_DATA_ERRORS:
                log.report(f"{label.file}: {os.path.basename(image)}: a label needs a category, and numbers in box2d.")
        return Annotation(rows)

    def _get_frame(self, label: Label) -> _Frame:
        return label.content or self._read_frames(label.file, is_per_image=True)[""]

    def _read_frames(self, file: str, is_per_image: bool) -> dict[str, _Frame]:
        content = read_json(file, MAX_LABEL_BYTES if is_per_image else MAX_INDEX_BYTES, _compact_object)
        try:
            if is_per_image:
                return {"": self._create_frame(content.get("attributes"), content["frames"][0]["objects"])}
            return {
                os.path.basename(frame["name"]): self._create_frame(frame.get("attributes"), frame.get("labels"))
                for frame in (content["frames"] if isinstance(content, dict) else content)
            }
        except MALFORMED_DATA_ERRORS as error:
            raise YolonsaError(f"{file}: not BDD100K labels ({error!r}). It needs a list of frames.") from error

    def _create_frame(self, attributes: dict[str, Any] | None, objects: list[Any] | None) -> _Frame:
        required = self._required_attributes.items()
        is_selected = all(normalise_name(str((attributes or {}).get(key))) in values for key, values in required)
        return _Frame(is_selected, [item for item in objects or [] if item is not None])


def _list_split_files(split: str) -> list[str]:
    return [directory + name.format(split) for name in _SPLIT_FILES for directory in ("labels/", "")]


def _compact_object(item: dict[str, Any]) -> Any:
    """Replace a label with a short tuple, or with None for a lane or an area."""
    if "category" not in item:
        return item
    if not isinstance(box := item.get("box2d"), dict):
        return None
    is_crowd = isinstance(attributes := item.get("attributes"), dict) and bool(attributes.get("crowd"))
    return sys.intern(str(item["category"])), is_crowd, *map(box.get, _SIDES)
