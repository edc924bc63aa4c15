"""Raises an error where unused annotation files would have labelled images that have no label."""

import os
import re
from collections import defaultdict
from collections.abc import Container

from yolonsa.datasets.inventory import normalise_case, normalise_stem
from yolonsa.datasets.io.images import IMAGE_SUFFIXES
from yolonsa.datasets.io.text import read_head
from yolonsa.datasets.labels.recognition import ANNOTATION_SUFFIXES, EMPTY, recognise_format
from yolonsa.datasets.layout import remove_kind_components
from yolonsa.errors import YolonsaError

_PER_IMAGE_FORMATS = ("yolo", "kitti", "voc", "labelme", EMPTY)
_IMAGE_NAME = re.compile(
    rf"""[^\s"'/\\<>,;=][^"'/\\<>,;=\n]{{0,200}}?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})\b"""
)


def check_unused_annotations(
    files: list[str],
    used_files: Container[str],
    images: list[str],
    unlabelled: list[str],
    missing_images: dict[str, str],
    label_format: str,
) -> None:
    """Raise if one of `files` holds labels for one of the `unlabelled` images.

    Args:
        files: Every file of the dataset.
        used_files: Those that a reader has claimed.
        images: The images of one split.
        unlabelled: Those of them that have no label.
        missing_images: Image names in label files that were found nowhere, each with its label file.
        label_format: The domain's `format`.
    """
    dataset_images = [file for file in files if file.lower().endswith(IMAGE_SUFFIXES)]
    image_locations = set(map(remove_kind_components, {os.path.dirname(image) for image in dataset_images}))
    split_locations = set(map(remove_kind_components, {os.path.dirname(image) for image in images}))
    unlabelled_by_stem = defaultdict(list)
    for image in unlabelled:
        unlabelled_by_stem[normalise_stem(image)].append(image)
    other_stems = set(map(normalise_stem, set(dataset_images).difference(unlabelled)))

    orphans = {normalise_stem(name): f"{name} in {file}" for name, file in missing_images.items()}
    parsed_files = set(missing_images.values())
    for file in files:
        if file in used_files or file in parsed_files or not file.lower().endswith(ANNOTATION_SUFFIXES):
            continue
        stem, location = normalise_stem(file), remove_kind_components(os.path.dirname(file))
        stem = normalise_stem(stem) if stem.endswith(IMAGE_SUFFIXES) else stem
        if location in image_locations and location not in split_locations and stem in other_stems:
            continue  # a label of an image outside this split
        named_images = [
            image
            for image in unlabelled_by_stem.get(stem, ())
            if location == remove_kind_components(os.path.dirname(image))
            or not (location in image_locations or stem in other_stems)
        ]
        if (stem in other_stems and not named_images) or not (file_format := recognise_format(file)):
            continue
        if not named_images and file_format not in _PER_IMAGE_FORMATS:
            stems = list(map(normalise_stem, _IMAGE_NAME.findall(normalise_case(read_head(file)))))
            is_near = any(location == other[: len(location)] for other in split_locations)
            stems_of_split = (stem for stem in stems if is_near or stem not in other_stems)
            named_images = [image for stem in stems_of_split for image in unlabelled_by_stem.get(stem, ())]
            # Tools rename uploads, so a file that names no image at all may be the only labels of this split.
            if is_near and len(unlabelled) == len(images) and stems and other_stems.isdisjoint(stems):
                named_images = named_images or unlabelled
        if named_images and file_format != EMPTY:
            raise YolonsaError(
                f"{named_images[0]} has no label, but {file} holds {file_format} annotations for it. "
                f"{_suggest_fix(file_format, label_format)}"
            )
        if not named_images and file_format in _PER_IMAGE_FORMATS and location in split_locations:
            orphans[stem] = file
    _check_orphans(orphans, len(images), unlabelled)


def _suggest_fix(file_format: str, label_format: str) -> str:
    if not file_format.islower():
        return "That format is not supported: export the labels as COCO, YOLO or Pascal VOC."
    if file_format == label_format or (label_format == "auto" and file_format in _PER_IMAGE_FORMATS):
        return "Move it beside the image or into a labels directory, or out of the dataset if it is not ground truth."
    return f"Set format: {file_format} in a data file, or move it out of the dataset."


def _check_orphans(orphans: dict[str, str], image_count: int, unlabelled: list[str]) -> None:
    """Labels of deleted images are harmless. Many of them, or one named almost like an unlabelled image, are not."""
    labelled_count = image_count - len(unlabelled)
    if len(orphans) > max(labelled_count, image_count / 10, 1):
        raise YolonsaError(
            f"Only {labelled_count:,} of {image_count:,} images have a label, and {len(orphans):,} labels, such as "
            f"{min(orphans.values())}, match no image. Give each label its image's name."
        )
    images_by_tokens = {_split_tokens(normalise_stem(image)): image for image in unlabelled} if orphans else {}
    for stem, orphan in orphans.items():
        tokens = _split_tokens(stem)
        # The same name but for separators and zero padding, or with a prefix or suffix such as frame_ or _copy.
        for variant in filter(None, (tokens, tokens[1:], tokens[:-1])):
            if image := images_by_tokens.get(variant):
                raise YolonsaError(
                    f"{orphan} matches no image, and {image} has no label. Rename it if it is that image's label, "
                    "and remove it otherwise."
                )


def _split_tokens(stem: str) -> tuple[str, ...]:
    return tuple(token.lstrip("0") or "0" for token in re.findall(r"\d+|[^\W\d_]+", stem))
