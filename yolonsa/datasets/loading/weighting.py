"""Draws the records of a stream in proportion to their weights, with an unchanged number of draws per epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.records import Record

_GOLDEN_RATIO_FRACTION = 0.6180339887  # its multiples cover [0, 1) evenly, so every record has its turn


@dataclass(frozen=True)
class WeightedResampler:
    """Systematic resampling: an epoch holds each record its expected number of times, rounded up or down.

    Attributes:
        cumulative_counts: (N,) the expected number of draws per epoch of the first 1 to N records.
    """

    cumulative_counts: NDArray[np.float64]

    @classmethod
    def create(cls, records: Sequence[Record]) -> Self | None:
        """Return the resampler of `records`, or None if their weights are equal."""
        weights = np.array([record.weight for record in records])
        return cls(weights.cumsum() / weights.mean()) if len(weights) and np.ptp(weights) else None

    def resample(self, indices: list[int], start: int) -> list[int]:
        """Return the record index for each of `indices`, which are an unweighted order from position `start`."""
        length = len(self.cumulative_counts)
        offsets = (np.arange(start, start + len(indices)) // length + 1) * _GOLDEN_RATIO_FRACTION % 1
        return self.cumulative_counts.searchsorted(indices + offsets).clip(max=length - 1).tolist()
