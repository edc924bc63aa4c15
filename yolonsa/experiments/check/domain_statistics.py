"""Statistics of one domain, from every label and a sample of the images."""

import os
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.analysis.duplicates import find_near_duplicates
from yolonsa.datasets.analysis.histograms import compute_mean_histograms
from yolonsa.datasets.analysis.transparency import describe_transparency, measure_transparent_fraction
from yolonsa.datasets.domain import Domain
from yolonsa.datasets.io.images import verify_image
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.datasets.splits.selection import read_all_records
from yolonsa.errors import YolonsaError

MAX_OPENED_IMAGES = 2000
MAX_DECODED_IMAGES = 300
EXAMPLE_COUNT = 6
MAX_COMPARED_IMAGES = 5000
MAX_COMPARED_BYTES = 2**30  # decoding time is proportional to file size, which varies 20-fold between formats
TINY_BOX_PIXELS = 8  # the stride of a YOLO's finest feature map


@dataclass(frozen=True)
class SplitCounts:
    """Image counts of one split (all, labelled, labelled with no box) and its box count per class."""

    images: int
    labelled: int
    background: int
    boxes: dict[str, int]


@dataclass(frozen=True)
class DomainStatistics:
    """Counts, invalid files, intensity histograms and box sizes of one domain.

    `sizes` (N,) is the square root of each sampled box's area, in pixels at `imgsz`; `classes` (N,) is its class index.
    `examples` are random readable images, and those with boxes come first.
    """

    train: SplitCounts
    val: SplitCounts
    notes: list[str]
    opened_count: int
    unreadable: list[str]
    compared_count: int
    duplicates: list[tuple[str, str]]  # (train image, similar val image)
    histograms: NDArray[np.float64] = field(repr=False)  # (4, bins): brightness, red, green, blue
    sizes: NDArray[np.float64] = field(repr=False)
    classes: NDArray[np.int16] = field(repr=False)
    examples: list[Record] = field(repr=False)
    train_records: list[Record] = field(repr=False)  # or else the val images, without their labels
    transparent_fraction: float = 0.0  # of a sample of a source's training images

    @property
    def levels(self) -> NDArray[np.float64]:
        """The centre of each histogram bin, from 0 to 255; shape (bins,)."""
        bins = self.histograms.shape[1]
        return (np.arange(bins) + 0.5) * 256 / bins

    @property
    def means(self) -> NDArray[np.float64]:
        """The mean brightness, red, green and blue intensity; shape (4,)."""
        return self.histograms @ self.levels

    def count_boxes(self, name: str) -> int:
        """Return the number of boxes of class `name` in both splits."""
        return self.train.boxes[name] + self.val.boxes[name]


def compute_domain_statistics(domains: list[Domain], imgsz: int, problems: list[str]) -> DomainStatistics:
    """Read the labels of `domains` and a sample of their images.

    Args:
        domains: The sources, or the target.
        imgsz: The training image size at which box sizes are measured.
        problems: Output list; each invalid label is appended as "file:line: cause".

    Returns:
        The statistics of all of `domains` together.
    """
    train, val, notes = read_all_records(domains, problems)
    transparent_fraction = 0.0
    try:
        if domains[0].role == "source" and (transparent_fraction := measure_transparent_fraction(train.labelled)):
            notes.append(describe_transparency("source", transparent_fraction))
    except YolonsaError as error:
        problems.append(str(error))
    records = {record.image: record for record in train.records + val.records}
    # Labelled images first: if few images are labelled, a uniform sample could contain no box.
    sample = sorted(shuffle_by_hash(list(records), 0), key=lambda image: not records[image].labelled)[
        :MAX_OPENED_IMAGES
    ]
    sizes, classes, unreadable, total_bytes = [np.zeros(0)], [np.zeros(0, np.int16)], [], 1
    readable_records = []
    for image in sample:
        try:
            height, width = verify_image(image)
        except YolonsaError as error:
            unreadable.append(str(error))
            continue
        readable_records.append(records[image])
        total_bytes += os.path.getsize(image)
        is_object = records[image].classes >= 0
        sides = np.diff(records[image].boxes[is_object].reshape(-1, 2, 2), axis=1)[:, 0]
        sizes.append(np.sqrt(sides.prod(1) * height * width) * imgsz / max(height, width))
        classes.append(records[image].classes[is_object])
    compared_count = min(len(records), MAX_COMPARED_IMAGES, MAX_COMPARED_BYTES * len(sample) // total_bytes)
    return DomainStatistics(
        _count_split(train.records, domains[0].names),
        _count_split(val.records, domains[0].names),
        notes,
        len(sample),
        unreadable,
        compared_count if train.records and val.records else 0,
        find_near_duplicates(train.records, val.records, compared_count),
        compute_mean_histograms(list(records.values()), MAX_DECODED_IMAGES),
        np.concatenate(sizes),
        np.concatenate(classes),
        sorted(readable_records, key=lambda record: not len(record.classes))[:EXAMPLE_COUNT],
        train.records or [Record.create_unlabelled(record.image) for record in val.records],
        transparent_fraction,
    )


def _count_split(records: list[Record], names: list[str]) -> SplitCounts:
    labelled = [record for record in records if record.labelled]
    classes = np.concatenate([np.zeros(0, int), *(record.classes for record in labelled)])
    boxes = np.bincount(classes[classes >= 0], minlength=len(names)).tolist()
    background = sum(not len(record.classes) for record in labelled)
    return SplitCounts(len(records), len(labelled), background, dict(zip(names, boxes, strict=True)))
