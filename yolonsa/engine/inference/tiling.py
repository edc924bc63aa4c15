"""The merge of the detections of overlapping tiles and of the whole image."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.images import read_image_size
from yolonsa.datasets.io.tiles import TILE_OVERLAP, compute_tile_grid, get_file_path, split_tile_path
from yolonsa.datasets.records import Record
from yolonsa.evaluation.matching import Detections

MATCH_IOU = 0.6
EDGE_MARGIN = 0.01  # of a tile's side: a box that ends this close to an edge inside the image is truncated by it


def merge_tile_detections(whole: Detections, tiles: list[Detections], corners: NDArray[np.int64]) -> Detections:
    """Combine the detections of an image's tiles with those of the whole image, into one for each object.

    Two boxes of one class are the same object if they match within the region that both passes see. The higher score
    is kept, and each side of its box that a tile's edge truncates is extended by the other boxes.

    Args:
        whole: The detections of the whole image. Those that fit in the overlap of the tiles are dropped, because one
            tile shows such an object completely, at a higher resolution.
        tiles: The detections of T tiles, each normalised by the size of its tile.
        corners: (T, 4) the result of `compute_tile_grid`.

    Returns:
        Detections by descending score, normalised by the size of the image.
    """
    windows = (np.vstack([corners, [0, 0, *corners[-1, 2:]]]) / np.tile(corners[-1, 2:], 2)).astype(np.float32)
    window_sizes = windows[:, 2:] - windows[:, :2]
    is_large = (whole.boxes[:, 2:] - whole.boxes[:, :2] > TILE_OVERLAP * window_sizes[0]).any(1)
    passes = [*map(_drop_fragments, tiles, windows[:-1], strict=True), whole.filter_by_mask(is_large)]
    pass_indices = np.repeat(np.arange(len(passes)), [len(detections.scores) for detections in passes])
    boxes, classes, scores = (
        np.concatenate([getattr(detections, name) for detections in passes]) for name in ("boxes", "classes", "scores")
    )
    order = np.argsort(-scores, kind="stable")
    boxes, classes, scores, pass_indices = boxes[order], classes[order], scores[order], pass_indices[order]
    windows = windows[pass_indices]
    boxes = boxes * np.tile(windows[:, 2:] - windows[:, :2], 2) + np.tile(windows[:, :2], 2)
    margins = EDGE_MARGIN * np.tile(window_sizes[0], 2)
    # The parts of an object that spans many tiles may first form several groups, which the next iteration joins.
    while (roots := _find_roots(boxes, classes, windows, pass_indices)) is not None:
        is_truncated, is_root = np.abs(boxes - windows) < margins, roots == np.arange(len(roots))
        boxes, windows = (np.where(is_truncated, _enclose_groups(array, roots), array) for array in (boxes, windows))
        boxes, windows, pass_indices = boxes[is_root], windows[is_root], pass_indices[is_root]
        classes, scores = classes[is_root], scores[is_root]
    return Detections(boxes.clip(0, 1), classes, scores)


def _drop_fragments(detections: Detections, window: NDArray[np.float32]) -> Detections:
    """Drop the truncated boxes that lie within a tile's overlap with its neighbour, which shows more of them."""
    edge_distances = np.abs(detections.boxes - [0, 0, 1, 1])
    extents = np.tile(detections.boxes[:, 2:] - detections.boxes[:, :2], 2)
    is_truncated = (edge_distances < EDGE_MARGIN) & (window != [0, 0, 1, 1])
    return detections.filter_by_mask(~(is_truncated & (extents < TILE_OVERLAP - EDGE_MARGIN)).any(1))


def merge_tile_records(records: list[Record]) -> list[Detections]:
    """Return the detections of each image, given scored boxes for its unlabelled records from `Tiling.split_record`."""
    merged = []
    for file, group in groupby(records, lambda record: get_file_path(record.image)):
        passes = {record.image: Detections(record.boxes, record.classes, np.asarray(record.scores)) for record in group}
        *tile_detections, detections = passes.values()
        if tile_detections and (tile := split_tile_path(next(iter(passes)))[1]):
            corners = compute_tile_grid(read_image_size(file), (tile.side, tile.side))
            detections = merge_tile_detections(detections, tile_detections, corners)
        merged.append(detections)
    return merged


def _enclose_groups(boxes: NDArray[np.float32], roots: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return (N, 4) `boxes`, with each root replaced by the box that encloses its group."""
    extents = boxes.copy()
    np.minimum.at(extents[:, :2], roots, boxes[:, :2])
    np.maximum.at(extents[:, 2:], roots, boxes[:, 2:])
    return extents


def _find_roots(
    boxes: NDArray[np.float32], classes: NDArray[np.int16], windows: NDArray[np.float32], pass_indices: NDArray[np.intp]
) -> NDArray[np.intp] | None:
    """Group N boxes, by descending score, that are complete within (N, 4) `windows`.

    Each box joins the group of the earlier box of another pass that it matches best.

    Returns:
        (N,) the first box of each box's group, or None if no two boxes match.
    """
    parents = np.arange(len(boxes))
    left, top, right, bottom = boxes.T.copy()
    for pass_index in np.unique(pass_indices):
        is_member = pass_indices == pass_index
        window = np.hstack([windows[is_member, :2].min(0), windows[is_member, 2:].max(0)])
        is_visible = (left < window[2]) & (top < window[3]) & (right > window[0]) & (bottom > window[1])
        members, others = np.flatnonzero(is_member), np.flatnonzero(is_visible & ~is_member)
        rows, columns = np.nonzero((members[:, None] > others) & (classes[members, None] == classes[others]))
        children, candidates = members[rows], others[columns]
        first = _intersect_boxes(boxes[children], windows[candidates])
        second = _intersect_boxes(boxes[candidates], windows[children])
        intersections = _compute_areas(_intersect_boxes(first, second))
        ious = intersections / (_compute_areas(first) + _compute_areas(second) - intersections).clip(1e-20)
        matches = np.flatnonzero(ious > MATCH_IOU)
        matches = matches[np.argsort(-ious[matches], kind="stable")]
        matched_children, best_indices = np.unique(children[matches], return_index=True)
        parents[matched_children] = candidates[matches[best_indices]]
    if (parents == np.arange(len(boxes))).all():
        return None
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return parents


def _intersect_boxes(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.hstack([np.maximum(first[:, :2], second[..., :2]), np.minimum(first[:, 2:], second[..., 2:])])


def _compute_areas(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
