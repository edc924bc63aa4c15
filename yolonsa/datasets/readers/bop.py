"""BOP scenes: SCENE/rgb/N.png, with scene_gt.json and scene_gt_info.json, or with scene_gt_coco.json."""

import os
from collections.abc import Iterator
from functools import cached_property
from math import inf
from pathlib import Path
from typing import Any

from yolonsa.class_names import normalise_name
from yolonsa.datasets.inventory import normalise_stem
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, read_json
from yolonsa.datasets.readers.base import (
    MALFORMED_DATA_ERRORS,
    Annotation,
    Label,
    Reader,
    ReadLog,
    convert_xywh_to_xyxy,
    create_row,
    format_id,
    is_mostly_hidden,
)
from yolonsa.datasets.readers.class_lists import read_configured_names
from yolonsa.datasets.readers.coco import CocoReader
from yolonsa.errors import YolonsaError


class BopReader(Reader):
    """An entry is a scene, or a directory of scenes such as `train_pbr`."""

    @cached_property
    def _coco_reader(self) -> CocoReader:
        return self.create_sibling(CocoReader)

    @cached_property
    def _names_by_id(self) -> dict[str, str]:
        """Object id N is the Nth class, unless the data file's classes are themselves ids."""
        if not (names := read_configured_names(self)):
            if any(name.isdigit() for name in [*self.default_names, *(self.config.classes or ())]):
                return {}
            self.notes.add(f"{self.root} has no class names, so object id 1 is taken to be the first of names.")
        return {str(object_id): name for object_id, name in enumerate(names or self.default_names, 1)}

    def list_images(self, entry: str) -> list[str]:
        """Return each scene's `rgb` images, or its `gray` ones if it has none."""
        images = []
        for scene in map(Path, self.inventory.walk(self.resolve_path(entry))):
            children = {os.path.basename(path) for path in self.inventory.list_directory(str(scene)).subdirectories}
            if name := next((name for name in (self.config.images, "rgb", "gray") if name in children), None):
                images += self.list_directory_images(scene / name)
        return images

    def find_labels(self, entry: str, images: list[str]) -> Iterator[tuple[str, Label]]:
        """Prefer scene_gt_info.json, which has the visible extent of each object."""
        images_by_scene: dict[str, list[str]] = {}
        for image in images:
            images_by_scene.setdefault(os.path.dirname(os.path.dirname(image)), []).append(image)
        for scene, scene_images in images_by_scene.items():
            poses, info, coco = (os.path.join(scene, f"scene_gt{part}.json") for part in ("", "_info", "_coco"))
            if os.path.isfile(poses) and os.path.isfile(info):
                names = _read_category_names(self.claim_file(coco)) if os.path.isfile(coco) else {}
                frames = _read_frames(self.claim_file(poses), info, names)
                keys = ((image, normalise_stem(image).lstrip("0")) for image in scene_images)
                yield from ((image, Label(self, info, frames[key])) for image, key in keys if key in frames)
            elif os.path.isfile(coco):
                yield from ((image, Label(self, coco, label)) for image, label in self._coco_reader.read_labels(coco))
            elif os.path.isfile(poses):
                raise YolonsaError(f"{poses} has poses but no boxes. Run calc_gt_info.py of bop_toolkit to add them.")

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Return the visible box of each object. A mostly hidden one is an ignore region."""
        if isinstance(label.content, Label):
            annotation = self._coco_reader.read_annotation(image, label.content, log)
            return Annotation([(self._get_name(row[0]), *row[1:]) for row in annotation.rows], annotation.stated_size)
        rows = []
        for number, (name, box, visible_fraction) in enumerate(label.content, 1):
            try:
                if not 0 <= float(visible_fraction) < inf:
                    raise ValueError(visible_fraction)
                if float(visible_fraction) > 0:
                    is_hidden = is_mostly_hidden(float(visible_fraction), log)
                    rows.append(create_row(self._get_name(name), convert_xywh_to_xyxy(*box), is_hidden))
                else:
                    log.counts["fully hidden objects dropped"] += 1
            except MALFORMED_DATA_ERRORS:
                log.report(f"{label.file}: object {number} of {image} needs a bbox_visib and a visib_fract.")
        return Annotation(rows)

    def _get_name(self, name: str) -> str:
        return self._names_by_id.get(name, name) if normalise_name(name).isdigit() else name


def _read_category_names(file: str) -> dict[str, str]:
    try:
        content = read_json(file, MAX_INDEX_BYTES, lambda item: None if "image_id" in item else item)
        return {format_id(category["id"]): str(category["name"]) for category in content["categories"]}
    except MALFORMED_DATA_ERRORS as error:
        raise YolonsaError(
            f"{file}: not COCO labels ({error!r}). It needs categories with an id and a name."
        ) from error


def _read_frames(poses_file: str, info_file: str, names: dict[str, str]) -> dict[str, list[tuple[str, Any, Any]]]:
    """Return each object's name, visible box and visible fraction, by frame number without leading zeros."""
    poses, info = (read_json(file, MAX_INDEX_BYTES) for file in (poses_file, info_file))
    try:
        return {
            frame.lstrip("0"): [
                (
                    names.get(object_id := format_id(pose["obj_id"]), object_id),
                    item.get("bbox_visib"),
                    item.get("visib_fract"),
                )
                for pose, item in zip(frame_poses, info[frame], strict=True)
            ]
            for frame, frame_poses in poses.items()
        }
    except MALFORMED_DATA_ERRORS as error:
        raise YolonsaError(
            f"{poses_file} and {info_file} should list the same objects per frame ({error!r})."
        ) from error
