"""Replicator's BasicWriter: rgb_N.png with bounding_box_2d_tight_N.npy, in one directory or one per annotator."""

import io
import os
import re
from collections.abc import Iterator
from functools import cached_property
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from yolonsa.datasets.io.text import MAX_LABEL_BYTES, read_bytes, read_json
from yolonsa.datasets.readers.base import (
    MALFORMED_DATA_ERRORS,
    Annotation,
    Corners,
    Label,
    Reader,
    ReadLog,
    create_row,
    is_mostly_hidden,
)
from yolonsa.datasets.readers.kitti import KittiReader
from yolonsa.errors import YolonsaError

_RGB_NAME = re.compile(r"(.*)rgb_([\d_]+)\.\w+")
_ANNOTATORS = ("bounding_box_2d_tight", "bounding_box_2d_loose")
_FIELDS = ["semanticId", "x_min", "y_min", "x_max", "y_max"]


class _Prim(NamedTuple):
    names: list[str]  # its own classes and those inherited from its ancestors
    corners: Corners
    occlusion: float  # -1 for a prim with children
    path: str | None


class ReplicatorReader(Reader):
    """An entry is an output directory of BasicWriter, or of KittiWriter."""

    @cached_property
    def _kitti_reader(self) -> KittiReader:
        return self.create_sibling(KittiReader)

    def list_images(self, entry: str) -> list[str]:
        """Return the output of the rgb annotator."""
        images = self.list_directory_images(self.resolve_path(entry))
        rgb_images = [image for image in images if _RGB_NAME.fullmatch(os.path.basename(image))]
        return rgb_images or self._kitti_reader.list_images(entry)

    def find_labels(self, entry: str, images: list[str]) -> Iterator[tuple[str, Label]]:
        """Yield each frame's tight boxes, or its loose ones if it has none."""
        if not _RGB_NAME.fullmatch(os.path.basename(images[0])):
            yield from self._kitti_reader.find_labels(entry, images)
            return
        for image in images:
            directory, name = os.path.split(image)
            prefix, frame = _RGB_NAME.findall(name)[0]
            starts = (
                os.path.join(candidate, prefix + annotator)
                for annotator in _ANNOTATORS
                for candidate in (directory, os.path.join(os.path.dirname(directory), annotator))
            )
            if start := next((start for start in starts if os.path.isfile(f"{start}_{frame}.npy")), None):
                names_file, paths_file = (f"{start}_{part}_{frame}.json" for part in ("labels", "prim_paths"))
                paths = self.claim_file(paths_file) if os.path.isfile(paths_file) else None
                yield image, Label(self, f"{start}_{frame}.npy", (self.claim_file(names_file), paths))

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Return one box per object. A child prim has only the classes that its ancestors lack."""
        names_file, paths_file = label.content
        prims, rows = _read_prims(label.file, names_file, paths_file, log), []
        ancestors = _find_ancestors(prims)
        own_names = [
            [name for name in prim.names if not any(name in prims[index].names for index in indices)]
            for prim, indices in zip(prims, ancestors, strict=True)
        ]
        part_occlusions: dict[int, list[float]] = {}
        for prim, names, indices in zip(prims, own_names, ancestors, strict=True):
            if not names:
                log.counts["meshes merged into their parent's box"] += 1
            for index in indices if prim.occlusion >= 0 else ():
                part_occlusions.setdefault(index, []).append(prim.occlusion)
        for index, (prim, names) in enumerate(zip(prims, own_names, strict=True)):
            occlusion = prim.occlusion if prim.occlusion >= 0 else min(part_occlusions.get(index, [0]))
            is_hidden = bool(names) and is_mostly_hidden(1 - occlusion, log)
            rows += [create_row(name, prim.corners, is_hidden) for name in names]
        return Annotation(rows)


def _read_prims(boxes_file: str, names_file: str, paths_file: str | None, log: ReadLog) -> list[_Prim]:
    try:
        table = np.load(io.BytesIO(read_bytes(boxes_file)), allow_pickle=False).ravel()
        if not table.size:
            return []
        boxes = table[_FIELDS].tolist()
        occlusions = table["occlusionRatio"].tolist() if "occlusionRatio" in table.dtype.names else [0] * len(boxes)
    except (*MALFORMED_DATA_ERRORS, EOFError, MemoryError, SyntaxError, TokenError) as error:
        raise YolonsaError(f"{boxes_file}: should be a NumPy table of {', '.join(_FIELDS)}.") from error
    semantics = read_json(names_file, MAX_LABEL_BYTES)
    paths: Any = read_json(paths_file, MAX_LABEL_BYTES) if paths_file else [None] * len(boxes)
    if not isinstance(paths, list) or len(paths) != len(boxes):
        raise YolonsaError(f"{paths_file}: should list one prim path for each of the {len(boxes):,} boxes.")
    prims = []
    for number, ((semantic_id, left, top, right, bottom), occlusion, path) in enumerate(
        zip(boxes, occlusions, paths, strict=True), 1
    ):
        try:
            names = semantics[str(semantic_id)].get("class", "(no class)").split(",")
            corners = create_row("", (left, top, right + 1, bottom + 1))[1:5]  # x_max and y_max are inclusive
            prims.append(_Prim([name.strip() for name in names], corners, float(occlusion), path and str(path)))
        except MALFORMED_DATA_ERRORS:
            log.report(f"{boxes_file}: box {number} needs finite corners, and its id {semantic_id} in {names_file}.")
    return prims


def _find_ancestors(prims: list[_Prim]) -> list[list[int]]:
    """Return the indices of each prim's ancestors: by path, or else by inherited classes and containment."""
    if all(prim.path for prim in prims):
        indices = {prim.path: index for index, prim in enumerate(prims)}
        paths = [str(prim.path) for prim in prims]
        prefixes = ((path[: match.start()] for match in re.finditer("/", path)) for path in paths)
        return [[indices[prefix] for prefix in group if prefix in indices] for group in prefixes]

    def is_ancestor(parent: _Prim, child: _Prim) -> bool:
        has_children = parent.occlusion < 0 <= child.occlusion
        inherits = set(parent.names) < set(child.names) or (has_children and set(parent.names) == set(child.names))
        (left, top, right, bottom), (x1, y1, x2, y2) = parent.corners, child.corners
        return inherits and left <= x1 and top <= y1 and x2 <= right and y2 <= bottom

    max_name_count = max(len(prim.names) for prim in prims)
    parents = [index for index, prim in enumerate(prims) if prim.occlusion < 0 or len(prim.names) < max_name_count]
    return [[index for index in parents if is_ancestor(prims[index], prim)] for prim in prims]
