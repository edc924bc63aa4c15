"""Converts readers' annotations to records: classes matched by name, boxes normalised, clipped and deduplicated."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from itertools import chain
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from yolonsa.class_names import MERGED_CLASS_NAME, normalise_name, remove_copy_suffix
from yolonsa.constants import IGNORE
from yolonsa.datasets.io.images import read_image_header
from yolonsa.datasets.labels.sizes import CoordinateFrame, Orientation, Size, select_frame
from yolonsa.datasets.readers.base import Annotation, BoxRow, Label, Reader, ReadLog
from yolonsa.datasets.records import Record
from yolonsa.errors import YolonsaError, build_unknown_name_error

MAX_BOXES = 5000
_ROUNDING_TOLERANCE = 1e-4  # an overhang this small comes from printing six digits, and is not counted
_AGREEMENT_TOLERANCE = 0.02  # two exports of one box differ by up to a pixel
_MAX_LISTED_CLASSES = 6


class RecordBuilder:
    """Builds the records of one split. `names` are the classes that the records index."""

    def __init__(self, domain_title: str, split: str, reader: Reader, names: list[str], log: ReadLog) -> None:
        self._title, self._reader, self._names, self._log = domain_title, reader, names, log
        self._split = split
        self._dropped: Counter[str] = Counter()
        self._records: dict[str, Record] = {}
        self._labels: dict[str, Label] = {}
        self._class_lists: dict[str, tuple[str, ...] | None] = {}
        self._size_conflicts: dict[tuple[Size, Size, Orientation], list[tuple[str, Label, Annotation]]]
        self._size_conflicts = defaultdict(list)

        indices = {self._get_key(name): index for index, name in enumerate(names)}
        if names == [MERGED_CLASS_NAME] and MERGED_CLASS_NAME not in map(normalise_name, reader.default_names):
            indices |= dict.fromkeys(map(self._get_key, reader.default_names), 0)
        if (mapping := reader.config.classes) is not None:
            pairs = ((self._get_key(name), self._get_key(mapped_name)) for name, mapped_name in mapping.items())
            indices = {key: indices[mapped_key] for key, mapped_key in pairs if mapped_key in indices}
        ignored = dict.fromkeys(map(self._get_key, reader.config.ignore), IGNORE)
        indices = dict.fromkeys(reader.IGNORED, IGNORE) | indices | ignored
        self._map_class = cache(
            lambda name: indices.get(self._get_key(name), indices.get(self._get_key(remove_copy_suffix(name))))
        )

    def add_label(self, image: str, label: Label) -> None:
        """Read one label of `image`. Further labels of the same image must agree with it."""
        try:
            annotation = label.reader.read_annotation(image, label, self._log)
            if len(rows := annotation.rows) > MAX_BOXES:
                raise YolonsaError(
                    f"{image} has {len(rows):,} boxes, over the limit of {MAX_BOXES:,}. Cut it into tiles."
                )
            if (stated := annotation.stated_size) is not None and rows:
                if all(0 < row[3] <= 1 and 0 < row[4] <= 1 and (row[3] < 1 or row[4] < 1) for row in rows):
                    raise YolonsaError(f"{label.file}: the boxes of {image} look like fractions, and should be pixels.")
                height, width, orientation = read_image_header(image)
                if stated != (height, width) and min(stated) > 0 and isfinite(stated[0] * stated[1]):
                    self._size_conflicts[stated, (height, width), orientation].append((image, label, annotation))
                    return
                rows = CoordinateFrame((height, width)).normalise(rows)
            self._add_record(image, label, rows, annotation.class_names)
        except YolonsaError as error:
            self._log.report(str(error))

    def build_records(self, is_representative: bool) -> dict[str, Record]:
        """Return the records by image.

        Args:
            is_representative: Whether most of the split was added, so that a class that never occurred is absent.
        """
        for conflict, items in self._size_conflicts.items():
            try:
                frame, reason = select_frame(
                    items[0][1].file, *conflict, [row for item in items for row in item[2].rows]
                )
                self._log.counts[reason] += len(items)
                for image, label, annotation in items:
                    self._add_record(image, label, frame.normalise(annotation.rows), annotation.class_names)
            except YolonsaError as error:
                self._log.report(str(error))
        for reader in {id(label.reader): label.reader for label in self._labels.values()}.values():
            reader.validate_split(self._log)
        if self._dropped:
            listed = [f"{name} {count:,}" for name, count in self._dropped.most_common()]
            self._log.counts[f"boxes of other classes dropped ({_abbreviate(listed)})"] = self._dropped.total()
        has_box = self._find_classes_with_boxes()
        self._validate_classes(is_representative, bool(has_box.any()))
        self._mark_annotated_classes(has_box)
        return self._records

    def _get_key(self, name: str) -> str:
        return self._reader.SYNONYMS.get(key := normalise_name(name), key)

    def _add_record(self, image: str, label: Label, rows: list[BoxRow], class_names: tuple[str, ...] | None) -> None:
        if image not in self._records:
            self._records[image] = self._create_record(image, rows, self._log.counts, self._dropped)
            self._labels[image], self._class_lists[image] = label, class_names
        elif not _have_equal_boxes(self._records[image], self._create_record(image, rows, Counter(), Counter())):
            raise YolonsaError(
                f"{self._labels[image].file} and {label.file} give different boxes for {image}. "
                "Remove one, or choose with format: and train: in a data file."
            )

    def _create_record(self, image: str, rows: list[BoxRow], counts: Counter[str], dropped: Counter[str]) -> Record:
        unique_boxes: dict[tuple[float, float, float, float, int, int], None] = {}
        has_class_region = False
        for name, left, top, right, bottom, is_region in rows:
            index = self._map_class(name)
            if index is None:
                dropped[name.strip()] += 1
                continue
            overhang = 0.0
            if left < 0 or top < 0 or right > 1 or bottom > 1:
                overhang = max(-left, -top, right - 1, bottom - 1)
                left, top, right, bottom = max(left, 0), max(top, 0), min(right, 1), min(bottom, 1)
            box = (left, top, right, bottom, IGNORE, index) if is_region else (left, top, right, bottom, index, IGNORE)
            if right - left < 1e-6 or bottom - top < 1e-6:
                counts["boxes with no area inside the image dropped"] += 1
            elif box in unique_boxes:
                counts["repeated boxes dropped"] += 1
            else:
                unique_boxes[box] = None
                has_class_region |= is_region
                if overhang > _ROUNDING_TOLERANCE:
                    counts["boxes clipped to the image"] += 1
        table = np.fromiter(chain.from_iterable(unique_boxes), np.float32, 6 * len(unique_boxes)).reshape(-1, 6)
        region_classes = table[:, 5].astype(np.int16) if has_class_region else None
        return Record(image, table[:, :4].copy(), table[:, 4].astype(np.int16), region_classes=region_classes)

    def _find_classes_with_boxes(self) -> NDArray[np.bool_]:
        classes = np.concatenate([np.full(1, IGNORE, np.int16), *(record.classes for record in self._records.values())])
        return np.bincount(classes + 1, minlength=len(self._names) + 1)[1:] > 0

    def _validate_classes(self, is_representative: bool, has_objects: bool) -> None:
        class_lists = dict.fromkeys(self._class_lists.values())
        listed = list(dict.fromkeys(name for names in class_lists for name in names or ()))
        if is_representative and listed and self._reader.LISTS_ALL_CLASSES:
            keys = {self._get_key(variant) for name in listed for variant in (name, remove_copy_suffix(name))}
            for name in [*(self._reader.config.classes or ()), *self._reader.config.ignore]:
                if self._get_key(name) not in keys:
                    raise build_unknown_name_error(f"{self._title} class", name, listed)
        is_any_listed = any(self._map_class(name) not in (None, IGNORE) for name in listed)
        if self._dropped and not has_objects and not is_any_listed and (is_representative or listed):
            names = listed or list(self._dropped)
            self._log.report(
                f"None of the {self._title}'s classes ({', '.join(names[:12])}) is among "
                f"{', '.join(self._names[:12])}. Map them in the data file, as in classes: "
                f"{{{names[0]}: {self._names[0]}}}."
            )

    def _mark_annotated_classes(self, has_box: NDArray[np.bool_]) -> None:
        """Set `annotated` where a class has no box in the split, or is not in the image's class list."""
        masks = {}
        for names in set(self._class_lists.values()):
            # Labels without any box are all background, which is evidence for every listed class.
            mask = has_box.copy() if has_box.any() else np.ones_like(has_box)
            if names:
                listed = set(map(self._map_class, names))
                mask &= np.array([index in listed for index in range(len(mask))])
            if not mask.all():
                masks[names] = mask
        for image, class_list in self._class_lists.items() if masks else ():
            if class_list in masks:
                self._records[image] = replace(self._records[image], annotated=masks[class_list])
        image_counts = Counter(self._class_lists.values())
        for names in filter(masks.__contains__, image_counts):
            missing = [name for name, is_annotated in zip(self._names, masks[names], strict=True) if not is_annotated]
            self._reader.notes.add(
                f"{self._title.capitalize()} {self._split}: {image_counts[names]:,} images are not annotated for "
                f"{_abbreviate(missing)}, so those classes are neither background nor scored there."
            )


def _abbreviate(items: list[str]) -> str:
    return ", ".join(items[:_MAX_LISTED_CLASSES] + ["..."] * (len(items) > _MAX_LISTED_CLASSES))


def _have_equal_boxes(first: Record, second: Record) -> bool:
    if len(first.classes) != len(second.classes):
        return False
    is_close = (np.abs(first.boxes[:, None] - second.boxes) <= _AGREEMENT_TOLERANCE).all(2)
    matches = is_close & (first.classes[:, None] == second.classes)
    return bool(matches.any(0).all() and matches.any(1).all())
