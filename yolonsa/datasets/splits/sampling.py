"""Orderings of the source images. `samples=N` takes the first N, so smaller samples nest in larger ones."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from yolonsa.datasets.analysis.histograms import compute_image_histograms, compute_mean_histograms
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import shuffle_by_hash

_WINDOW_SIZE = 8  # candidates per selection; trades histogram match against diversity
_TARGET_SAMPLE_COUNT = 500


def iterate_random(records: list[Record], seed: int) -> Iterator[Record]:
    """Yield `records` in a seeded pseudo-random order."""
    by_image = {record.image: record for record in records}
    return (by_image[image] for image in shuffle_by_hash(list(by_image), seed))


def iterate_stratified(records: list[Record], seed: int) -> Iterator[Record]:
    """Yield `records` interleaved by rarest class, so that every prefix keeps the class ratios."""
    frequency = np.bincount(np.concatenate([record.classes for record in records]) + 1).tolist()
    strata: dict[int | None, list[Record]] = {}
    for record in iterate_random(records, seed):
        present = (index for index in record.classes.tolist() if index >= 0)
        rarest = min(present, key=lambda index: (frequency[index + 1], index), default=None)
        strata.setdefault(rarest, []).append(record)
    positions = [((rank + 0.5) / len(group), record) for group in strata.values() for rank, record in enumerate(group)]
    return (record for _, record in sorted(positions, key=lambda position: position[0]))


def iterate_matched(records: list[Record], seed: int, target: list[Record]) -> Iterator[Record]:
    """Yield, of each `_WINDOW_SIZE` random candidates, the one that best matches the sample's histograms to `target`.

    Rejected candidates are requeued, so about `_WINDOW_SIZE` images are decoded per yielded record.
    """
    target_cdf = compute_mean_histograms(target, _TARGET_SAMPLE_COUNT).cumsum(-1)
    queue, excess = deque(iterate_random(records, seed)), np.zeros_like(target_cdf)
    cdf_differences: dict[str, np.ndarray] = {}
    while queue:
        if any(record.image not in cdf_differences for record in islice(queue, _WINDOW_SIZE)):
            uncached_images = [
                record.image for record in islice(queue, 8 * _WINDOW_SIZE) if record.image not in cdf_differences
            ]
            cdf_differences.update(
                zip(
                    uncached_images,
                    (compute_image_histograms(uncached_images).cumsum(-1) - target_cdf).astype(np.float32),
                    strict=True,
                )
            )
        window = [queue.popleft() for _ in range(min(_WINDOW_SIZE, len(queue)))]
        # The area between cumulative histograms is the earth mover's distance.
        distances = np.abs(excess + np.stack([cdf_differences[record.image] for record in window])).sum((1, 2))
        best = window.pop(int(distances.argmin()))
        excess += cdf_differences.pop(best.image)
        queue.extend(window)
        yield best
