"""Training records that each name one tile of a large image, so that every loader and labeller sees tiles."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from yolonsa.constants import IGNORE
from yolonsa.datasets.io.images import read_image_size
from yolonsa.datasets.io.tiles import Tile, compute_tile_grid, create_tile_path, requires_tiling
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly, shuffle_by_hash
from yolonsa.errors import YolonsaError

MIN_TILE_COVERAGE = 0.5  # of an object's area; below it the object is an ignored region of the tile
MIN_BACKGROUND_TILES = 2  # of each labelled image
MIN_TILE_SIDE = 32  # pixels
MAX_MEASURED_IMAGES = 200
MAX_SAMPLED_TILES = 300


@dataclass(frozen=True)
class Tiling:
    """How a run divides its images. Each tile is resized to `imgsz`.

    Attributes:
        tile: The side of the target's tiles in pixels, or None if the run is not tiled.
        source_zoom: A source image's long side divided by the side of its tiles. Below 1, the image is reduced.
        source_tile: That side in pixels for a typical source image, or None if the source is not divided.
        description: The choice and its evidence, for the user. Empty if there is nothing to report.
    """

    tile: int | None = None
    source_zoom: float = 1.0
    source_tile: int | None = None
    description: str = ""

    def get_tile(self, domain: str) -> int | None:
        """Return the tile with which the images of `domain`, "source" or "target", are scored."""
        return self.source_tile if domain == "source" else self.tile

    def count_passes(self, records: list[Record], domain: str) -> float:
        """Estimate the number of model inputs that scoring the `records` of `domain` takes."""
        if not (tile := self.get_tile(domain)):
            return len(records)
        sizes = [size for _, size in iterate_image_sizes(records)] or [(1, 1)]
        return len(records) * fmean(
            1 + len(compute_tile_grid(size, (tile, tile))) * requires_tiling(size, tile) for size in sizes
        )

    def split_streams(self, streams: dict[str, list[Record]]) -> dict[str, list[Record]]:
        """Return `streams` with each large image replaced by its tiles, which are consecutive."""
        if self.tile is None:
            return streams
        return {
            name: [tile for record in records for tile in self.split_record(record, is_source=name == "source")]
            for name, records in streams.items()
        }

    def split_record(self, record: Record, is_source: bool = False) -> list[Record]:
        """Return the training records of one image.

        They are its tiles, and the whole image if it may show an object that no tile contains. Of a labelled image,
        the tiles without objects are limited to the number of those with objects, or `MIN_BACKGROUND_TILES`.
        """
        try:
            size = read_image_size(record.image)
        except YolonsaError:  # reported when the image is loaded
            return [record]
        side = max(MIN_TILE_SIDE, round(max(size) / self.source_zoom)) if is_source else self.tile
        if side and is_source and self.source_zoom < 1:
            return [replace(record, image=create_tile_path(record.image, Tile(0, 0, side)))]
        if not side or not requires_tiling(size, side):
            return [record]
        corners = compute_tile_grid(size, (side, side))
        windows = (corners / np.tile(size[::-1], 2)).astype(np.float32)
        paths = [create_tile_path(record.image, Tile(left, top, side)) for left, top in corners[:, :2].tolist()]
        whole = replace(record, image=create_tile_path(record.image, Tile(0, 0, max(size))))
        tiles, is_contained = {}, record.classes < 0
        for path, (tile, coverages) in zip(paths, _crop_labels(record, windows), strict=True):
            tiles[path] = replace(tile, image=path)
            is_contained |= coverages > 0.99
        if not record.labelled:
            return [*tiles.values(), whole]
        background_paths = shuffle_by_hash([path for path in paths if not (tiles[path].classes >= 0).any()], 0)
        for path in background_paths[max(MIN_BACKGROUND_TILES, len(paths) - len(background_paths)) :]:
            del tiles[path]
        return [*tiles.values(), *([] if is_contained.all() else [whole])]


def sample_tile_paths(paths: list[str], tile: int | None) -> list[str]:
    """Return an even sample of the tiles of the images at `paths`, or `paths` if none is larger than `tile`."""
    records = Tiling(tile).split_streams({"unlabelled": [Record.create_unlabelled(path) for path in paths]})
    return [record.image for record in sample_evenly(records["unlabelled"], max(len(paths), MAX_SAMPLED_TILES))]


def iterate_image_sizes(records: list[Record]) -> Iterator[tuple[Record, tuple[int, int]]]:
    """Yield the readable records of an even sample of `MAX_MEASURED_IMAGES`, each with its height and width."""
    for record in sample_evenly(records, MAX_MEASURED_IMAGES):
        with suppress(YolonsaError):  # reported when the image is loaded
            yield record, read_image_size(record.image)


def _crop_labels(record: Record, windows: np.ndarray) -> Iterator[tuple[Record, np.ndarray]]:
    """Yield the labels in each of (T, 4) normalised `windows`, and the (N,) fraction of each box that it covers."""
    areas = (record.boxes[:, 2:] - record.boxes[:, :2]).prod(1).clip(min=1e-20)
    for window in windows:
        origin, size = np.tile(window[:2], 2), np.tile(window[2:] - window[:2], 2)
        clipped = record.boxes.clip(origin, np.tile(window[2:], 2))
        coverages = (clipped[:, 2:] - clipped[:, :2]).prod(1) / areas
        classes = np.where(coverages < MIN_TILE_COVERAGE, IGNORE, record.classes).astype(np.int16)
        yield replace(record, boxes=(clipped - origin) / size, classes=classes).filter_by_mask(coverages > 0), coverages
