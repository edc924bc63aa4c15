"""A random sample of the target's photos without near-duplicates, as a dataset that the user labels for a score."""

import shutil
from itertools import batched
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from yolonsa.datasets.analysis.duplicates import DUPLICATE_THRESHOLD, compute_signatures
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.evaluation.intervals import forecast_ap50_margin
from yolonsa.evaluation.label_free import ScoreSample
from yolonsa.files import write_text

MAX_IMAGE_COUNT = 100
MAX_OBJECT_COUNT = 2000  # of crowded photos, fewer are selected, down to MIN_SCENE_COUNT
MAX_CANDIDATE_COUNT = 300
MIN_SCENE_COUNT = 30  # with fewer, as from a static camera, other moments of the same views complete the sample
COPY_THRESHOLD = 0.98  # signature correlation of images in which nothing moved
SHUFFLE_SEED = 1
CHUNK_SIZE = 20


def select_score_images(images: list[str], max_count: int = MAX_IMAGE_COUNT) -> tuple[list[str], int]:
    """Select up to `max_count` readable `images` at random, independently of any model.

    Returns:
        The images, and the number of them that are no near-duplicate of an earlier one. Those come first.
    """
    signatures: dict[str, NDArray[np.float32]] = {}
    selected: list[str] = []

    def add_distinct_images(candidates: list[str], threshold: float) -> None:
        for image in candidates:
            is_distinct = all(signatures[image] @ signatures[other] <= threshold for other in selected)
            if is_distinct and signatures[image].any() and len(selected) < max_count:
                selected.append(image)

    shuffled = shuffle_by_hash(images, SHUFFLE_SEED)[:MAX_CANDIDATE_COUNT]
    for chunk in map(list, batched(shuffled, CHUNK_SIZE, strict=False)):
        signatures |= zip(chunk, compute_signatures(chunk), strict=True)
        add_distinct_images(chunk, DUPLICATE_THRESHOLD)
        if len(selected) == max_count:
            break
    scene_count = len(selected)
    if scene_count < MIN_SCENE_COUNT:
        add_distinct_images(list(signatures), COPY_THRESHOLD)
    return selected, scene_count


def write_score_sample(
    output_directory: Path, images: list[str], names: list[str], object_counts: NDArray[np.number]
) -> ScoreSample | None:
    """Copy a sample of `images` to `output_directory`, without model labels, which would bias the score.

    Args:
        output_directory: Becomes a valid `target=` of `val` and `export` once it has labels.
        images: The target's unlabelled photos.
        names: The class names.
        object_counts: (pilot images, classes) the estimated objects in a photo, for the forecast of the interval.

    Returns:
        The description of the sample, or None if no image is readable.
    """
    mean_object_count = float(object_counts.sum(1).mean())
    affordable_count = round(MAX_OBJECT_COUNT / max(1, mean_object_count))
    selected, scene_count = select_score_images(images, min(max(affordable_count, MIN_SCENE_COUNT), MAX_IMAGE_COUNT))
    if not selected:
        return None
    write_text(output_directory / "labels" / "classes.txt", "".join(f"{name}\n" for name in names))
    # As a val split, all of the sample is used by `export` too, which would otherwise hold out a fifth of it.
    content = {"names": names, "target": {"format": "auto", "val": "images", "background": True}}
    write_text(output_directory / "data.yaml", yaml.safe_dump(content))
    (output_directory / "images").mkdir(exist_ok=True)
    for index, image in enumerate(selected):
        # A link would let a labelling tool modify the original. The index makes equal file names distinct.
        shutil.copyfile(image, output_directory / "images" / f"{index:02}-{Path(image).name[-60:]}")
    margin = forecast_ap50_margin(object_counts, len(selected))
    return ScoreSample(len(selected), scene_count, round(mean_object_count * len(selected)), margin)
