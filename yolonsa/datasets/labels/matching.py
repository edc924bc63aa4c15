"""Assigns each per-image label file to at most one image."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from yolonsa.datasets.analysis.duplicates import compute_signatures, group_duplicates
from yolonsa.datasets.inventory import Inventory, normalise_case, normalise_stem
from yolonsa.datasets.layout import (
    IMAGE_DIRECTORY_NAMES,
    LABEL_DIRECTORY_NAMES,
    find_dataset_directory,
    is_inside,
    iterate_ancestors,
)
from yolonsa.errors import YolonsaError


class Rank(IntEnum):
    """How closely a label directory corresponds to an image directory. The lowest rank owns a label file."""

    SAME = 0  # train/a.txt for train/a.jpg
    MIRROR = 1  # labels/train/a.txt for images/train/a.jpg
    PARALLEL = 2  # labels/train/a.txt for train/a.jpg
    SHARED = 3  # labels/a.txt for train/a.jpg


class LabelDirectory(NamedTuple):
    """A directory that may hold an image's label. Any image under `scope` may claim its files."""

    rank: Rank
    path: str
    scope: str


@dataclass(frozen=True)
class LabelMatcher:
    """Matches label files to images by name and relative directory.

    Attributes:
        inventory: The listing to search.
        root: The domain's directory. Shared label directories are searched up to its parent.
        image_directory_names: Lower-case names of directories that a label directory mirrors.
    """

    inventory: Inventory
    root: str
    image_directory_names: frozenset[str] = IMAGE_DIRECTORY_NAMES

    def match(self, images: list[str], suffix: str) -> list[tuple[str, str]]:
        """Return (image, label file) pairs for the label files that end in `suffix`.

        Raises:
            YolonsaError: A label file matches different images equally well.
        """
        index_directory = cache(
            lambda path: {normalise_stem(file): file for file in self.inventory.list_directory_files(path, (suffix,))}
        )

        @cache
        def list_indices(directory: str) -> list[tuple[LabelDirectory, dict[str, str]]]:
            candidates = self.list_label_directories(directory)
            return [(candidate, index) for candidate in candidates if (index := index_directory(candidate.path))]

        owners: dict[str, tuple[Rank, str]] = {}
        ties: dict[str, list[str]] = {}
        contested_stems: dict[str, set[str]] = defaultdict(set)

        def claim_labels(image: str) -> None:
            for candidate, file in _iterate_claims(image, list_indices(image.rpartition(os.sep)[0])):
                if candidate.rank >= Rank.PARALLEL:
                    contested_stems[candidate.scope].add(normalise_stem(file))
                if file not in owners or candidate.rank < owners[file][0]:
                    owners[file] = candidate.rank, image
                    ties.pop(file, None)
                elif candidate.rank == owners[file][0]:
                    ties.setdefault(file, [owners[file][1]]).append(image)

        for image in images:
            claim_labels(image)
        # An image of another split, or of none, may have an equal or better claim.
        requested = set(images)
        rivals = {
            image
            for scope, stems in contested_stems.items()
            for image in self.inventory.list_images(scope)
            if image not in requested and normalise_stem(image) in stems
        }
        for image in sorted(rivals):
            claim_labels(image)
        for file, claimants in ties.items():
            if requested.intersection(claimants):
                owners[file] = Rank.SAME, _select_among_conversions(file, claimants)
        return [(image, file) for file, (_, image) in owners.items() if image in requested]

    def list_label_directories(self, directory: str) -> list[LabelDirectory]:
        """Return the directories that may hold labels for the images in `directory`, by ascending rank."""
        candidates = [LabelDirectory(Rank.SAME, directory, directory)]
        outermost = min(os.path.dirname(self.root), find_dataset_directory(self.root, self.root), key=len)
        for ancestor in iterate_ancestors(directory):
            parts = [part for part in directory[len(ancestor) :].split(os.sep) if part]
            is_mirrored = bool(parts) and parts[0].lower() in self.image_directory_names
            common_parts = [part for part in parts if part.lower() not in self.image_directory_names]
            children = self.inventory.list_directory(ancestor).subdirectories
            for base in (child for child in children if os.path.basename(child).lower() in LABEL_DIRECTORY_NAMES):
                rank = Rank.MIRROR if is_mirrored else Rank.PARALLEL
                for tail in (parts[is_mirrored:], common_parts):
                    candidates.append(LabelDirectory(rank, os.path.join(base, *tail), ancestor))
                if len(parts) == 1 or is_inside(ancestor, outermost):
                    tails = (common_parts[:count] for count in range(len(common_parts)))
                    candidates += [LabelDirectory(Rank.SHARED, os.path.join(base, *tail), ancestor) for tail in tails]
            if parts and is_inside(ancestor, self.root):
                if is_mirrored:
                    candidates.append(LabelDirectory(Rank.PARALLEL, os.path.join(ancestor, *parts[1:]), ancestor))
                candidates.append(LabelDirectory(Rank.SHARED, ancestor, ancestor))
        return sorted({candidate.path: candidate for candidate in sorted(candidates, reverse=True)}.values())


def _iterate_claims(
    image: str, indices: list[tuple[LabelDirectory, dict[str, str]]]
) -> Iterator[tuple[LabelDirectory, str]]:
    """Yield the label files that `image` claims. It claims a shared one only if it has no other."""
    if not indices:
        return
    directory, _, name = image.rpartition(os.sep)
    stem, _, extension = (name := normalise_case(name)).rpartition(".")
    has_claim = False
    for candidate, index in indices:
        if has_claim and candidate.rank == Rank.SHARED:
            return
        if file := index.get(name) or index.get(f"{stem}_{extension}") or index.get(stem):
            has_claim = True
            yield candidate, file
    if not has_claim:  # tools that flatten directories write cam0_a.txt for cam0/a.jpg
        parents = normalise_case(directory).rsplit(os.sep, 3)[1:]
        keys = ["_".join([*parents[start:], stem]) for start in range(len(parents))]
        for candidate, index in indices:
            if file := next((index[key] for key in keys if key in index), None):
                yield candidate._replace(rank=Rank.SHARED), file
                return


def _select_among_conversions(file: str, images: list[str]) -> str:
    """Return one of `images` if they are one picture in several formats, such as a.heic and a.jpg."""
    if len(set(map(os.path.dirname, images))) > 1 or len(group_duplicates(compute_signatures(images))) > 1:
        raise YolonsaError(
            f"{file} may label {images[0]} or {images[1]}. Put each label file beside its image, or mirror the image "
            "directories under labels/. Images in one directory need distinct names."
        )
    return min(images, key=lambda image: (image.lower().endswith((".heic", ".heif")), image))
