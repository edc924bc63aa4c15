"""COCO JSON, as COCO, Roboflow, CVAT, Label Studio, FiftyOne and BlenderProc write it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

from yolonsa.class_names import normalise_name, remove_copy_suffix
from yolonsa.datasets.io.path_matching import SearchPath, normalise_path, resolve_by_name, resolve_listed_paths
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, read_json
from yolonsa.datasets.labels.marks import COCO_CHECKSUM_KEY, compute_coco_checksum
from yolonsa.datasets.labels.recognition import recognise_format
from yolonsa.datasets.layout import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    find_dataset_directory,
    get_directory_split,
    get_file_split,
    is_inside,
    iterate_ancestors,
)
from yolonsa.datasets.readers.base import (
    MALFORMED_DATA_ERRORS,
    Annotation,
    BoxRow,
    Label,
    LabelStatus,
    Reader,
    ReadLog,
    convert_xywh_to_xyxy,
    create_row,
    enclose_rotated_box,
    format_id,
)
from yolonsa.errors import YolonsaError

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")


class _Object(NamedTuple):
    id: Any
    image_id: Any
    category_id: Any
    bbox: Any
    area: Any
    is_region: bool
    rotation: Any
    unsupported: str | None


class _ImageEntry(NamedTuple):
    size: tuple[float, float]
    objects: list[_Object]
    categories: dict[str, str]
    class_names: tuple[str, ...]
    checksum: str | None


class CocoReader(Reader):
    """An entry is a JSON file, which lists its images, or a directory of images with JSON files in or near it."""

    CHECKS_UNUSED_ANNOTATIONS = True

    @cached_property
    def _labels_by_file(self) -> dict[str, list[tuple[str, Label]]]:
        return {}

    def list_images(self, entry: str) -> list[str]:
        """Return the images that the JSON file `entry` lists, or those of a directory or list file."""
        if not entry.lower().endswith(".json"):
            return super().list_images(entry)
        return list(dict.fromkeys(image for image, _ in self.find_labels(entry, [])))

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Return the labels in the JSON file `entry`, or in the COCO files that are found by content."""
        if entry.lower().endswith(".json"):
            return self.read_labels(str(self.resolve_path(entry)), requires_images=True)
        directories = {image.rpartition(os.sep)[0] for image in images}
        return [pair for file in self._find_label_files(directories) for pair in self.read_labels(file)]

    def read_labels(self, file: str, requires_images: bool = False) -> list[tuple[str, Label]]:
        """Return an (image, label) pair for each image in `file`. With `requires_images`, a missing one is an error."""
        if file not in self._labels_by_file:
            content = read_json(file, MAX_INDEX_BYTES, _compact_object)
            try:
                self._labels_by_file[file] = list(self._iterate_labels(file, content, requires_images))
            except MALFORMED_DATA_ERRORS as error:
                raise YolonsaError(
                    f"{file}: not COCO labels ({error!r}). It needs images with an id and a file_name, categories "
                    "with an id and a name, and annotations with an image_id."
                ) from error
        return self._labels_by_file[file]

    def get_status(self, label: Label) -> LabelStatus:
        """Detect images without annotations, and those whose annotations `label` wrote."""
        entry: _ImageEntry = label.content
        try:
            if entry.checksum and entry.checksum == compute_coco_checksum(
                (item.category_id, item.bbox) for item in entry.objects
            ):
                return LabelStatus.PREDICTED
        except MALFORMED_DATA_ERRORS:  # reported by `read_annotation`
            return LabelStatus.COMPLETE
        return LabelStatus.COMPLETE if entry.objects else LabelStatus.EMPTY

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Convert the image's annotations. A crowd is an ignore region."""
        entry: _ImageEntry = label.content
        rows = []
        for item in entry.objects:
            try:
                rows.append(_parse_object(item, entry.categories, log))
            except YolonsaError as error:
                log.report(f"{label.file}: annotation {item.id} of image {item.image_id}: {error}")
        return Annotation(rows, entry.size, entry.class_names)

    def _find_label_files(self, image_directories: set[str]) -> list[str]:
        """Return the COCO files in `image_directories`, in their parents, and in label directories of either."""
        root = str(self.root)
        outermost = find_dataset_directory(root, root)
        if self.root.name.lower() in IMAGE_DIRECTORY_NAMES:
            outermost = min(outermost, str(self.root.parent), key=len)
        ancestors = {
            path for item in image_directories for path in iterate_ancestors(item) if is_inside(path, outermost)
        }
        directories = ancestors | image_directories
        for ancestor in ancestors:
            for child in self.inventory.list_directory(ancestor).subdirectories:
                if os.path.basename(child).lower() in LABEL_DIRECTORY_NAMES:
                    directories.update(self.inventory.walk(child))
        splits = {get_directory_split(directory[len(outermost) :]) for directory in image_directories}
        files = []
        for directory in sorted(directories):
            for file in self.inventory.list_directory_files(directory, (".json",)):
                name = os.path.basename(file)
                split = get_directory_split(directory[len(outermost) :]) or get_file_split(name)
                is_relevant = split is None or not splits.isdisjoint({split, None})
                if is_relevant and not name.startswith(_OTHER_TASK_PREFIXES) and recognise_format(file) == "coco":
                    files.append(file)
        return files

    def _iterate_labels(self, file: str, content: dict[str, Any], requires_images: bool) -> Iterator[tuple[str, Label]]:
        categories = _parse_categories(file, content.get("categories") or [])
        class_names = tuple(categories.values())
        objects = defaultdict(list)
        for item in content.get("annotations") or []:
            objects[format_id(item.image_id)].append(item)
        paths_by_id: dict[str, str] = {}
        for item in content["images"]:
            if (first := paths_by_id.setdefault(format_id(item["id"]), item["file_name"])) != item["file_name"]:
                raise YolonsaError(f"{file}: image id {item['id']} is both {first} and {item['file_name']}.")
        if unlisted := objects.keys() - paths_by_id.keys():
            if unlisted == objects.keys():
                raise YolonsaError(f"{file}: no annotation's image_id, such as {min(unlisted)}, is among the images.")
            self.notes.add(f"{file} has annotations for {len(unlisted):,} image ids that it does not list.")

        images = self._resolve_images(Path(file), [item["file_name"] for item in content["images"]])
        for item, image in zip(content["images"], images, strict=True):
            if image:
                size = float(item.get("height") or 0), float(item.get("width") or 0)
                entry = _ImageEntry(
                    size, objects[format_id(item["id"])], categories, class_names, item.get(COCO_CHECKSUM_KEY)
                )
                yield image, Label(self, file, entry)
            elif requires_images:
                raise YolonsaError(
                    f"{file}: cannot find its image {item['file_name']} from {self.root}. "
                    "Name the image directory with images: in the data file."
                )
            elif is_inside(file, str(self.root)):
                self.missing_images[normalise_path(item["file_name"]).rpartition("/")[2]] = file
        if None in images and is_inside(file, str(self.root)):
            self.notes.add(f"{file} lists {images.count(None):,} images that do not exist.")

    def _resolve_images(self, file: Path, paths: list[str]) -> list[str | None]:
        parents = [parent for parent in file.parents[:2] if parent.name.lower() in LABEL_DIRECTORY_NAMES]
        owner = parents[0].parent if parents else file.parent
        is_in_root = is_inside(str(file), str(self.root))
        images = resolve_listed_paths(self.inventory, file, paths, self._build_search_path(file, owner, is_in_root))
        if any(images) or not is_in_root:
            return images
        return resolve_by_name(self.inventory, file, paths, str(owner))

    def _build_search_path(self, file: Path, owner: Path, is_in_root: bool) -> SearchPath:
        split = get_file_split(file.name) or get_directory_split(str(file.parent.relative_to(owner)))
        split_directories = [
            Path(child)
            for base in dict.fromkeys([owner, owner / "images", self.root, self.root / "images"])
            for child in self.inventory.list_directory(str(base)).subdirectories
            if (name := os.path.basename(child)) == file.stem.removeprefix("instances_")
            or (split and get_directory_split(name) == split)
        ]
        bases = [file.parent, owner, *[self.root] * is_in_root]
        groups = [split_directories, *([base] for base in bases)]
        # The file's own directory comes first if it is itself a split directory.
        groups = [[file.parent], *groups] if get_directory_split(file.parent.name) else groups
        configured = [self.root / normalise_path(self.config.images)] if self.config.images else []
        return [configured, *([base / name for base in group for name in (".", "images", "data")] for group in groups)]


def _parse_categories(file: str, items: list[dict[str, Any]]) -> dict[str, str]:
    """Return the names by id. BlenderProc repeats an id for each copy of an object: cone, cone.001 and so on."""
    categories: dict[str, str] = {}
    for item in items:
        key, name = format_id(item["id"]), str(item["name"])
        if (first := categories.setdefault(key, name)) != name:
            if normalise_name(remove_copy_suffix(first)) != normalise_name(remove_copy_suffix(name)):
                raise YolonsaError(f"{file}: category id {key} is both '{first}' and '{name}'. Give each its own id.")
            categories[key] = remove_copy_suffix(first)
    return categories


def _parse_object(item: _Object, categories: dict[str, str], log: ReadLog) -> BoxRow:
    if (name := categories.get(format_id(item.category_id))) is None:
        raise YolonsaError(f"category_id {item.category_id} is not among the categories.")
    if item.unsupported or (isinstance(item.bbox, list) and len(item.bbox) == 5):
        cause = item.unsupported or "a rotated bbox of five numbers"
        raise YolonsaError(f"{cause} is not supported. Export axis-aligned boxes as left, top, width and height.")
    try:
        left, top, width, height = map(float, item.bbox)
        corners = convert_xywh_to_xyxy(left, top, width, height)
        row = create_row(name, enclose_rotated_box(corners, float(item.rotation or 0), log), item.is_region)
    except MALFORMED_DATA_ERRORS:
        raise YolonsaError(f"bbox should be four numbers (left, top, width, height), not {item.bbox}.") from None
    is_corner_area = isinstance(item.area, int | float) and isclose(item.area, (width - left) * (height - top))
    if is_corner_area and 0 < left < width and 0 < top < height:
        raise YolonsaError(f"by its area, bbox {item.bbox} is two corners. It should be left, top, width and height.")
    return row


def _compact_object(item: dict[str, Any]) -> Any:
    """Replace an annotation with a tuple, which releases its segmentation: most of a COCO file."""
    if "image_id" not in item or "file_name" in item:
        return item
    attributes = item.get("attributes")
    is_cvat = isinstance(attributes, dict)  # CVAT sets iscrowd on every mask
    is_region = item.get("ignore") in (1, "1") or (item.get("iscrowd") in (1, "1") and not is_cvat)
    unsupported = next((f"{key}={item[key]}" for key in ("rotation", "angle") if item.get(key)), None)
    if item.get("bbox_mode", 1) != 1:
        unsupported = f"bbox_mode={item['bbox_mode']}"
    # Only the area of a box without a mask says how its four numbers are meant.
    area = None if item.get("segmentation") else item.get("area")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return _Object(
        item.get("id"),
        item["image_id"],
        item.get("category_id"),
        item.get("bbox"),
        area,
        is_region,
        rotation,
        unsupported,
    )
