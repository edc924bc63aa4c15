"""Reads each label in the format that its content shows."""

import os
import re
from collections.abc import Iterator
from functools import cached_property

from yolonsa.datasets.inventory import normalise_stem
from yolonsa.datasets.labels.recognition import EMPTY, recognise_format
from yolonsa.datasets.readers.base import Label, Reader
from yolonsa.datasets.readers.bop import BopReader
from yolonsa.datasets.readers.coco import CocoReader
from yolonsa.datasets.readers.kitti import WRITER_LABEL_DIRECTORY, KittiReader
from yolonsa.datasets.readers.labelme import LabelmeReader
from yolonsa.datasets.readers.replicator import ReplicatorReader
from yolonsa.datasets.readers.solo import SoloReader
from yolonsa.datasets.readers.voc import VocReader
from yolonsa.datasets.readers.yolo import YoloReader
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError

_PER_IMAGE_READERS: dict[str, type[Reader]] = {
    "yolo": YoloReader,
    "kitti": KittiReader,
    "voc": VocReader,
    "labelme": LabelmeReader,
}
# Renderers write masks and depth maps too, so their readers also choose the images.
_RENDERER_FILES: dict[type[Reader], str] = {
    BopReader: r"scene_gt(_coco|_info)\.json",
    SoloReader: r"frame_data\.json|[/\\]captures_\d+\.json",
    ReplicatorReader: r"bounding_box_2d_\w+\.npy",
    KittiReader: rf"[/\\]({WRITER_LABEL_DIRECTORY}|label_2)[/\\]\d+\.txt",
}
_AUXILIARY_DIRECTORY = re.compile(r"[/\\](masks?(_visib)?|depths?|normals?|\w*segmentation\w*)([/\\]|$)", re.IGNORECASE)
_SAMPLE_COUNT = 32


class AutoReader(Reader):
    """An entry is a directory, a list file or a COCO file. One dataset may mix formats."""

    IGNORED = KittiReader.IGNORED + LabelmeReader.IGNORED
    CHECKS_UNUSED_ANNOTATIONS = True

    @cached_property
    def _readers(self) -> dict[str, Reader]:
        return {name: self.create_sibling(cls) for name, cls in (_PER_IMAGE_READERS | {"coco": CocoReader}).items()}

    @cached_property
    def _renderer_readers(self) -> dict[str, Reader]:
        return {}

    def list_images(self, entry: str) -> list[str]:
        """Return the images of `entry`, without masks and depth maps."""
        images = self._readers["coco"].list_images(entry)
        if not (directory := self.root / entry).is_dir():
            return images
        files = "\n".join(self.inventory.list_files(directory, (".json", ".npy", ".txt", "_instanceids.png")))
        if "_gtFine_instanceIds" in files:
            raise YolonsaError(f"{directory} is a Cityscapes dataset. Name it in a data file, with format: cityscapes.")
        for reader_type, pattern in _RENDERER_FILES.items():
            if re.search(f"(?m)({pattern})$", files):
                self._renderer_readers[entry] = self.create_sibling(reader_type)
                return self._renderer_readers[entry].list_images(entry)
        return _remove_auxiliary_images(images, len(os.path.abspath(directory)))

    def find_labels(self, entry: str, images: list[str]) -> Iterator[tuple[str, Label]]:
        """Yield the labels of every format that has a reader."""
        if entry in self._renderer_readers:
            yield from self._renderer_readers[entry].find_labels(entry, images)
            return
        labels = list(self._readers["coco"].find_labels(entry, images))
        for suffix in (".xml", ".json"):
            for image, file in self.matcher.match(images, suffix):
                if (name := recognise_format(file)) in _PER_IMAGE_READERS:
                    labels.append((image, Label(self._readers[name], file)))
        yield from labels
        yield from self._iterate_text_labels(images, {image for image, _ in labels})

    def _iterate_text_labels(self, images: list[str], labelled_images: set[str]) -> Iterator[tuple[str, Label]]:
        pairs = self.matcher.match(images, ".txt")
        sample = {recognise_format(file) for _, file in sample_evenly(pairs, _SAMPLE_COUNT)}
        is_all_yolo = not labelled_images and "yolo" in sample and sample <= {"yolo", EMPTY}
        formats = ["yolo" if is_all_yolo else recognise_format(file) for _, file in pairs]
        default = next((name for name in ("yolo", "kitti") if name in formats), None)
        for (image, file), name in zip(pairs, formats, strict=True):
            if name == EMPTY:
                name = default or "yolo"
            elif name is None and image not in labelled_images:  # among label files, a damaged one and not a caption
                name = default
            if name:
                yield image, Label(self._readers[name], file)


def _remove_auxiliary_images(images: list[str], prefix_length: int) -> list[str]:
    """Remove images in a directory such as `masks` that are named after an image elsewhere."""
    directories = {image.rpartition(os.sep)[0] for image in images}
    if not (auxiliary := {path for path in directories if _AUXILIARY_DIRECTORY.search(path, prefix_length)}):
        return images
    stems = {normalise_stem(image) for image in images if os.path.dirname(image) not in auxiliary}
    return [
        image
        for image in images
        if os.path.dirname(image) not in auxiliary
        or image.lower().endswith((".jpg", ".jpeg"))  # photos of a class called mask
        or stems.isdisjoint({stem := normalise_stem(image), stem.rpartition("_")[0]})
    ]
