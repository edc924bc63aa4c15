"""The value of `tile=auto` in training, and the scale of the source, from the sizes of the images and objects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from yolonsa.config import TileSize
from yolonsa.datasets.io.tiles import Tile, compute_tile_grid, create_tile_path, requires_tiling
from yolonsa.datasets.loading.tiling import Tiling, iterate_image_sizes
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly, shuffle_by_hash
from yolonsa.engine.inference.predictor import InferenceBackend, detect_objects, read_frames
from yolonsa.engine.inference.tiling import EDGE_MARGIN

# An object's size is the square root of its box's area.
SMALL_OBJECT_QUANTILE = 0.25
SMALL_OBJECT_PIXELS = 14  # at `imgsz`: under two cells of a YOLO's finest feature map
MIN_TILED_OBJECT_PIXELS = 24
MIN_LARGE_RATIO, MIN_LARGE_SIDE = 2.5, 1280  # a large photo's long side, over `imgsz` and in pixels
MIN_PANORAMA_SIDE = 5000  # pixels; such a photo is assumed to show a wider scene than a render does
MAX_SCALE_MISMATCH = 1.5  # the zoom augmentation covers it
MIN_SOURCE_ZOOM, MAX_SOURCE_ZOOM = 0.5, 16.0
MIN_OBJECT_COUNT = 5
PROBE_IMAGE_COUNT, PROBE_TILE_COUNT, PROBE_ZOOM_STEP = 8, 32, 4
PROBE_CONF, PROBE_MIN_PIXELS = 0.4, 16


@dataclass(frozen=True)
class ObjectSizes:
    """A weighted sample of N objects.

    Attributes:
        fractions: (N,) each object's size divided by the long side of its image.
        long_sides: (N,) that long side, in pixels.
        classes: (N,) indices into the class names of the data; negative for another class.
        weights: (N,) the number of objects that each represents.
    """

    fractions: NDArray[np.float64]
    long_sides: NDArray[np.float64]
    classes: NDArray[np.float64]
    weights: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.fractions)

    @classmethod
    def from_rows(cls, rows: list[tuple[float, int, int, float]]) -> Self:
        """Build the sample from one row of the four attributes for each object."""
        return cls(*np.array(rows, np.float64).reshape(-1, 4).T)

    @classmethod
    def from_labels(cls, records: list[Record]) -> Self:
        """Measure the labelled objects of a sample of `records`."""
        rows = []
        for record, size in iterate_image_sizes([record for record in records if len(record.classes)]):
            objects = record.filter_by_mask(record.classes >= 0)
            fractions = _compute_fractions(objects.boxes, size)
            rows += [
                (fraction, max(size), index, 1.0)
                for fraction, index in zip(fractions, objects.classes.tolist(), strict=True)
            ]
        return cls.from_rows(rows)

    def compute_small_quantile(self, values: NDArray[np.float64]) -> float:
        """Return the weighted `SMALL_OBJECT_QUANTILE` of the (N,) `values`."""
        return float(np.quantile(values, SMALL_OBJECT_QUANTILE, weights=self.weights, method="inverted_cdf"))


def select_tiling(
    requested: TileSize,
    imgsz: int,
    source: list[Record],
    target: list[Record],
    load_probe: Callable[[], tuple[InferenceBackend, list[int]] | None] = lambda: None,
    stored_tile: int | None = None,
) -> Tiling:
    """Resolve `tile=` for training. The result depends only on the arguments, so a resumed run repeats it.

    Args:
        requested: The value of `tile=`.
        imgsz: The input size.
        source: The source's training records.
        target: The target's records, with training labels only. If it is empty, the source takes its role.
        load_probe: Called if the target has large photos and too few labels. Returns a trained model at `imgsz`, and
            the data's index of each of its classes, or -1.
        stored_tile: The tile of the initial model, which `auto` keeps if there are too few labels.

    Returns:
        The tiling, with a description unless the photos are too small for the choice to arise.
    """
    if requested is False:
        return Tiling()
    target = target or source
    min_side = max(MIN_LARGE_RATIO * imgsz, MIN_LARGE_SIDE)
    sizes = {record.image: size for record, size in iterate_image_sizes(target)}
    large_sizes = {image: size for image, size in sizes.items() if max(size) >= min_side}
    tile = None if requested == "auto" else requested
    if not tile and len(large_sizes) <= SMALL_OBJECT_QUANTILE * len(sizes):
        return Tiling()

    source_objects, objects, origin = ObjectSizes.from_labels(source), ObjectSizes.from_labels(target), "labels"
    if len(objects) < MIN_OBJECT_COUNT:
        tile = tile or stored_tile
        if probe := load_probe():
            objects, origin = _probe_objects(*probe, large_sizes or sizes), "the initial model's detections"
    if len(objects) < MIN_OBJECT_COUNT and sizes:
        long_side = float(np.median([max(size) for size in (large_sizes or sizes).values()]))
        scales = np.minimum(source_objects.long_sides / long_side, 1) if long_side > MIN_PANORAMA_SIDE else 1
        long_sides = np.full(len(source_objects), long_side)
        objects = replace(source_objects, fractions=source_objects.fractions * scales, long_sides=long_sides)
        origin = "the source's labels"

    if not len(objects):
        evidence = "no object could be measured"
    else:
        input_pixels = imgsz * objects.compute_small_quantile(objects.fractions)
        evidence = f"a quarter of the objects are {input_pixels:.0f} pixels or less at imgsz={imgsz}, from {origin}"
        if not tile and input_pixels < SMALL_OBJECT_PIXELS:
            native_pixels = objects.compute_small_quantile(objects.fractions * objects.long_sides)
            tile = imgsz * 2 ** int(math.log2(max(1, native_pixels / MIN_TILED_OBJECT_PIXELS)))
    if not tile:
        return Tiling(description=f"tile=False: {evidence}. If the photos have smaller ones, set tile={imgsz}.")
    description = f"tile={tile}: {evidence}."
    if not len(source_objects):
        return Tiling(tile, description=description)
    source_side = float(np.median(source_objects.long_sides))
    zoom = _select_source_zoom(source_objects, objects, tile, imgsz, source_side / tile)
    if zoom != 1:
        description += f" Source images train at {zoom * imgsz / source_side:.2g} times their resolution."
    return Tiling(tile, zoom, round(source_side / zoom) if zoom > 1 else None, description)


def _select_source_zoom(source: ObjectSizes, target: ObjectSizes, tile: int, imgsz: int, equal_zoom: float) -> float:
    """Return the zoom that gives source objects the target's size in the input. `equal_zoom` uses the same tiles."""
    zooms = np.array([side / tile if requires_tiling((side,), tile) else 1 for side in target.long_sides.tolist()])
    target_fractions = target.fractions * zooms
    ratios = [
        np.quantile(target_fractions[mask], 0.5, weights=target.weights[mask], method="inverted_cdf")
        / np.median(source.fractions[source.classes == index])
        for index in np.intersect1d(source.classes, target.classes)
        for mask in [target.classes == index]
    ]
    if ratios:
        zoom = float(np.median(ratios))
    else:  # the sizes of other classes are not comparable
        zoom = max(1, MIN_TILED_OBJECT_PIXELS / (imgsz * source.compute_small_quantile(source.fractions)))
    for candidate in (1.0, equal_zoom):
        if 1 / MAX_SCALE_MISMATCH <= zoom / candidate <= MAX_SCALE_MISMATCH and candidate >= MIN_SOURCE_ZOOM:
            return candidate
    return min(max(round(zoom, 1), MIN_SOURCE_ZOOM), MAX_SOURCE_ZOOM)


def _probe_objects(backend: InferenceBackend, classes: list[int], sizes: dict[str, tuple[int, int]]) -> ObjectSizes:
    """Detect objects in a few images, and in samples of their tiles at each zoom up to native resolution.

    Each zoom counts the objects that are too small for the previous one. If the model knows a class of the data, its
    other classes are not counted.
    """
    images, imgsz, rows = sample_evenly(list(sizes), PROBE_IMAGE_COUNT), backend.imgsz, []
    tiles: dict[str, tuple[str, Tile, float, float, float]] = {}  # image, tile, weight, and the range of native sizes
    for image in images:
        side, max_pixels = max(sizes[image]), math.inf
        while max_pixels:
            corners = compute_tile_grid(sizes[image], (side, side))[:, :2].tolist()
            grid = {create_tile_path(image, tile): tile for tile in (Tile(left, top, side) for left, top in corners)}
            paths = shuffle_by_hash(list(grid), 0)[: PROBE_TILE_COUNT // len(images)]
            weight = math.prod(sizes[image]) / sum(math.prod(grid[path].clip_size(*sizes[image])) for path in paths)
            min_pixels = PROBE_MIN_PIXELS * side / imgsz if requires_tiling((side,), imgsz) else 0
            tiles |= {path: (image, grid[path], weight, min_pixels, max_pixels) for path in paths}
            side, max_pixels = max(imgsz, side // PROBE_ZOOM_STEP), min_pixels
    samples = list(tiles.values())
    for frame, detections in detect_objects(backend, read_frames(list(tiles), imgsz), 1, PROBE_CONF):
        image, tile, weight, min_pixels, max_pixels = samples[frame.index]
        tile_size, long_side = tile.clip_size(*sizes[image]), max(sizes[image])
        is_complete = (np.abs(detections.boxes - [0, 0, 1, 1]) >= EDGE_MARGIN).all(1) | (tile.side == long_side)
        objects = detections.filter_by_mask(is_complete)
        for pixels, index in zip(
            _compute_fractions(objects.boxes, tile_size) * max(tile_size), objects.classes, strict=True
        ):
            if min_pixels <= pixels < max_pixels and (classes[index] >= 0 or max(classes) < 0):
                rows.append((pixels / long_side, long_side, classes[index], weight))
    return ObjectSizes.from_rows(rows)


def _compute_fractions(boxes: NDArray[np.float32], size: tuple[int, int]) -> NDArray[np.float32]:
    """Return the size of each of (N, 4) normalised `boxes`, divided by the long side of an image of `size`."""
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1) * min(size) / max(size)).clip(min=1e-6)
