"""Detects damaged images, and training images that are copies of val images, before training."""

import filecmp
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from yolonsa.datasets.analysis.copies import find_copies
from yolonsa.datasets.inventory import normalise_stem
from yolonsa.datasets.io.images import verify_image
from yolonsa.errors import YolonsaError

MAX_DECODED_SOURCE_COUNT = 2000
_MIN_RENDER_SIZE_SHARE = 0.01
_MAX_NAMED_COUNT = 5


@dataclass
class ImageValidator:
    """Filters out damaged images and copies of val images, and records both.

    Attributes:
        damaged: The error message of each unreadable image.
        overlapping: The val image that each excluded training image is a copy of.
    """

    damaged: dict[str, str] = field(default_factory=dict)
    overlapping: dict[str, str] = field(default_factory=dict)
    _val_images_by_size: dict[int, dict[bytes, list[str]]] = field(default_factory=dict)
    _image_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)

    def register_val_images(self, images: Iterable[str]) -> list[str]:
        """Return the valid `images`, and exclude their byte copies from later `filter_train_images` calls."""
        valid_images = list(filter(self._is_valid, images))
        for image in valid_images:
            size = os.path.getsize(image)
            self._val_images_by_size.setdefault(size, defaultdict(list))[_read_middle_bytes(image, size)].append(image)
        return valid_images

    def filter_train_images(self, images: Iterable[str]) -> list[str]:
        """Return the `images` that are valid and not byte copies of a registered val image."""
        return [image for image in images if self._is_valid(image) and not self._is_byte_copy(image)]

    def remove_reencoded_copies(self, images: list[str], val_images: list[str], is_source: bool) -> list[str]:
        """Return the valid `images` that are not resized or re-encoded copies of `val_images`.

        A large source is too slow to decode, so only its images that may be photos are compared: those with the name
        of a val image, and those with its aspect ratio and a size that is rare in the source.
        """
        if not val_images:
            return images
        candidates = images
        if is_source and len(images) > MAX_DECODED_SOURCE_COUNT:
            sizes, stems = self._image_sizes, set(map(normalise_stem, val_images))
            ratios = {round(sizes[image][0] / sizes[image][1], 1) for image in val_images}
            rare_sizes = {
                size
                for size, count in Counter(map(sizes.__getitem__, images)).items()
                if count < _MIN_RENDER_SIZE_SHARE * len(images) and round(size[0] / size[1], 1) in ratios
            }
            candidates = [image for image in images if sizes[image] in rare_sizes or normalise_stem(image) in stems]
        self.overlapping |= (copies := find_copies(candidates, val_images))
        return [image for image in images if image not in copies]

    def format_notes(self) -> list[str]:
        """Return lines that name the excluded images."""
        copies = [
            image if image == val_image else f"{image} (as {val_image})"
            for image, val_image in self.overlapping.items()
        ]
        return [
            *_format_list("Left out", list(self.damaged.values()), "images that cannot be read"),
            *_format_list("Also in val, so not trained on", copies, "images that are also in val"),
        ]

    def _is_valid(self, image: str) -> bool:
        try:
            self._image_sizes[image] = verify_image(image)
        except YolonsaError as error:
            self.damaged[image] = str(error)
        return image not in self.damaged

    def _is_byte_copy(self, image: str) -> bool:
        if self._val_images_by_size and (size := os.path.getsize(image)) in self._val_images_by_size:
            for val_image in self._val_images_by_size[size].get(_read_middle_bytes(image, size), []):
                if filecmp.cmp(image, val_image, shallow=False):
                    self.overlapping[image] = val_image
                    return True
        return False


def _read_middle_bytes(image: str, size: int) -> bytes:
    with open(image, "rb") as file:
        file.seek(size // 2)
        return file.read(256)


def _format_list(prefix: str, items: list[str], kind: str) -> list[str]:
    rest = [f"Left out: {len(items) - _MAX_NAMED_COUNT:,} more {kind}."] if len(items) > _MAX_NAMED_COUNT else []
    return [f"{prefix}: {item}" for item in items[:_MAX_NAMED_COUNT]] + rest
