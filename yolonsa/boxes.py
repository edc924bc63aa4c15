"""Padded boxes of a batch, candidate selection and non-maximum suppression."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import batched_nms, box_convert, box_iou

from yolonsa.constants import IGNORE

PADDING = -2
MIN_SCORE = 0.05  # lower scores are noise, and numerous enough to bias every threshold downwards
OBJECT_SCORE = 0.25  # a detection above it counts as an object when a limit is derived from predictions
DEFAULT_MAX_DET = 100  # COCO's
DETECTIONS_PER_OBJECT = 1.5  # leaves a margin for false positives
MAX_NMS_CANDIDATES = 30_000
# The size of one temporary over pairs of boxes and cells. A CPU is fastest near its cache, a GPU with few launches.
CPU_CHUNK_BYTES, GPU_CHUNK_BYTES = 2**24, 2**26


def split_into_chunks(count: int, item_bytes: int, device: torch.device) -> list[slice]:
    """Return at least one slice of `range(count)`, each within the chunk size of `device` at `item_bytes` per item."""
    chunk_size = max(1, (CPU_CHUNK_BYTES if device.type == "cpu" else GPU_CHUNK_BYTES) // max(1, item_bytes))
    return [slice(start, start + chunk_size) for start in range(0, max(1, count), chunk_size)]


@dataclass(frozen=True)
class Boxes:
    """The boxes of B images, padded to M per image so that a training step needs no loop over images or boxes.

    Attributes:
        xyxy: (B, M, 4) left, top, right and bottom, in pixels.
        classes: (B, M) class indices. `IGNORE` marks a region that is neither object nor background, and `PADDING` an
            unused entry.
        scores: (B, M) confidences, 1 for ground truth.
        tiles: (B, T, 4) corners of the T rectangles that an image is composed of, such as the tiles of a mosaic.
        annotated: (B, T, classes) whether the dataset of each tile annotates each class. An object of another class
            may be present without a box. It is None, as is `tiles`, if every tile annotates every class.
        box_weights: (B, M) multipliers of each box's regression loss, or None if all are 1. They are set after a
            batch is assembled, so `append_boxes` and `concatenate` do not support them.
    """

    xyxy: Tensor
    classes: Tensor
    scores: Tensor
    tiles: Tensor | None = None
    annotated: Tensor | None = None
    box_weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, images: slice | Tensor) -> Self:
        return self._map_tensors(lambda tensor: tensor[images])

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: function(tensor) for name, tensor in vars(self).items() if tensor is not None})

    @property
    def objects(self) -> Tensor:
        """(B, M) mask of the boxes that have a class."""
        return self.classes >= 0

    @property
    def ignored(self) -> Tensor:
        """(B, M) mask of the ignored regions."""
        return self.classes == IGNORE

    def to(self, device: torch.device | str) -> Self:
        """Return the boxes on `device`. A copy to an accelerator is asynchronous."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=device != "cpu"))

    def filter_by_mask(self, keep: Tensor) -> Self:
        """Return a copy in which every box where the (B, M) mask `keep` is false is padding."""
        return replace(self, classes=self.classes.where(keep, PADDING))

    def gather(self, index: Tensor) -> Self:
        """Return the (B, K) boxes at `index`, which holds (B, K) indices along M."""
        xyxy = self.xyxy.take_along_dim(index[..., None], 1)
        classes, scores = self.classes.gather(1, index), self.scores.gather(1, index)
        box_weights = None if self.box_weights is None else self.box_weights.gather(1, index)
        return replace(self, xyxy=xyxy, classes=classes, scores=scores, box_weights=box_weights)

    def select_columns(self, columns: slice) -> Self:
        """Return a view of the boxes at `columns` along M."""
        xyxy, classes, scores = (tensor[:, columns] for tensor in (self.xyxy, self.classes, self.scores))
        box_weights = None if self.box_weights is None else self.box_weights[:, columns]
        return replace(self, xyxy=xyxy, classes=classes, scores=scores, box_weights=box_weights)

    def append_boxes(self, other: Boxes) -> Self:
        """Return the (B, M + K) boxes of this batch followed by the (B, K) boxes `other` of the same images."""
        names = ("xyxy", "classes", "scores")
        return replace(self, **{name: torch.cat([getattr(self, name), getattr(other, name)], 1) for name in names})

    def pad_to(self, box_count: int) -> Self:
        """Return the boxes with M increased to `box_count`. `box_weights` are not supported."""
        pad_count = box_count - self.classes.shape[1]
        xyxy, scores = pad(self.xyxy, (0, 0, 0, pad_count)), pad(self.scores, (0, pad_count))
        return replace(self, xyxy=xyxy, classes=pad(self.classes, (0, pad_count), value=PADDING), scores=scores)

    def trim_padding(self) -> Self:
        """Move padding to the end and reduce M to the largest box count, at least 1. Synchronises with the host."""
        is_padding = self.classes == PADDING
        return self.gather(is_padding.byte().argsort(dim=1, stable=True)[:, : max(1, int((~is_padding).sum(1).max()))])

    def contain(self, points: Tensor) -> Tensor:
        """Test which points lie in which boxes, edges included.

        Args:
            points: (P, 2) or (B, P, 2) x and y, in pixels.

        Returns:
            A (B, M, P) mask. Padding entries are tested like any other box.
        """
        return _contain_points(self.xyxy, points)

    def find_covered_points(self, points: Tensor, *masks: Tensor) -> list[Tensor]:
        """Reduce `contain` over subsets of the boxes, in memory that does not grow with M.

        Args:
            points: (P, 2) or (B, P, 2) x and y, in pixels.
            masks: (B, M) masks that each select a subset.

        Returns:
            For each subset, a (B, P) mask of the points that lie in one of its boxes.
        """
        covered = self.classes.new_zeros(len(masks), len(self), points.shape[-2], dtype=torch.bool)
        for chunk in split_into_chunks(self.classes.shape[1], covered[0].nbytes, points.device):
            inside = _contain_points(self.xyxy[:, chunk], points)
            for result, mask in zip(covered, masks, strict=True):
                result |= (inside & mask[:, chunk, None]).any(1)
        return list(covered)

    def find_annotated_classes(self, points: Tensor) -> Tensor | None:
        """Look up `annotated` for the tile of each point. A point outside the image takes the nearest tile.

        Args:
            points: (P, 2) or (B, P, 2) x and y, in pixels.

        Returns:
            A (B, P, classes) mask, or None if every class is annotated everywhere.
        """
        if self.tiles is None or self.annotated is None:
            return None
        points = points.clamp(self.tiles[..., :2].amin(1, keepdim=True), self.tiles[..., 2:].amax(1, keepdim=True))
        tile_indices = _contain_points(self.tiles, points).byte().argmax(1)
        return self.annotated.take_along_dim(tile_indices[..., None], 1)

    @classmethod
    def concatenate(cls, batches: list[Self]) -> Self:
        """Concatenate `batches` along B, padded to their largest M. Those that have tiles must have the same T."""
        box_count = max(batch.classes.shape[1] for batch in batches)
        padded = [batch.pad_to(box_count) for batch in batches]
        boxes = cls(*(torch.cat([getattr(batch, name) for batch in padded]) for name in ("xyxy", "classes", "scores")))
        for name in ("tiles", "annotated"):
            tensors = [getattr(batch, name) for batch in batches]
            if (example := next((tensor for tensor in tensors if tensor is not None), None)) is not None:
                # Tiles that annotate every class can have any corners.
                filled = [
                    example.new_ones(len(batch), *example.shape[1:]) if tensor is None else tensor
                    for batch, tensor in zip(batches, tensors, strict=True)
                ]
                boxes = replace(boxes, **{name: torch.cat(filled)})
        return boxes


def _contain_points(xyxy: Tensor, points: Tensor) -> Tensor:
    x, y = points[..., None, :, :].unbind(-1)
    left, top, right, bottom = xyxy[..., None].unbind(2)
    return (x >= left) & (x <= right) & (y >= top) & (y <= bottom)


def iterate_iou_chunks(first: Tensor, second: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices along K of the (B, M, K) IoU of (B, M, 4) `first` with (B, K, 4) `second`. Empty pairs give 0."""
    for chunk in split_into_chunks(second.shape[1], first.nbytes // 2, first.device):
        yield chunk, box_iou(first, second[:, chunk]).nan_to_num()


def compute_detection_limit(object_count: int) -> int:
    """Return the default `max_det` for images of up to `object_count` objects."""
    return max(DEFAULT_MAX_DET, math.ceil(DETECTIONS_PER_OBJECT * object_count))


def select_top_candidates(candidates: Tensor, count: int) -> Boxes:
    """Select the highest-scoring (box, class) pairs of each image.

    Args:
        candidates: (B, 4 + classes, N), as from `Detector.candidates`.
        count: Maximum number of pairs per image.

    Returns:
        (B, min(count, classes * N)) boxes, in descending order of score.
    """
    cxcywh, scores = candidates.float().tensor_split([4], dim=1)
    candidate_count = scores.shape[2]
    top_scores, indices = scores.flatten(1).topk(min(count, scores[0].numel()))
    selected = cxcywh.mT.take_along_dim((indices % candidate_count)[..., None], 1)
    return Boxes(box_convert(selected, "cxcywh", "xyxy"), indices // candidate_count, top_scores)


def apply_nms(candidates: Tensor, conf: float = 0.001, iou: float = 0.6, max_det: int | None = None) -> Boxes:
    """Apply exact per-class non-maximum suppression.

    Args:
        candidates: (B, 4 + classes, N), as from `Detector.candidates`.
        conf: A detection's score must exceed this.
        iou: A box is suppressed if its IoU with a higher-scoring box of its class exceeds this.
        max_det: Maximum number of detections per image. None keeps the best `DEFAULT_MAX_DET`, and every other
            detection above `MIN_SCORE`.

    Returns:
        (B, M) padded detections, in descending order of score.
    """
    # Every candidate above MIN_SCORE takes part, or the duplicates of some objects would displace other objects.
    counts = (candidates[:, 4:] > MIN_SCORE).sum((1, 2)).clamp(max=MAX_NMS_CANDIDATES)
    counts = counts.clamp(min=10 * max(DEFAULT_MAX_DET, max_det or 0))
    boxes = select_top_candidates(candidates, int(counts.max()))
    keep = torch.zeros_like(boxes.classes, dtype=torch.bool)
    for image_index, count in enumerate((boxes.scores > conf).sum(1).minimum(counts).tolist()):
        xyxy, scores, classes = (tensor[image_index, :count] for tensor in (boxes.xyxy, boxes.scores, boxes.classes))
        kept = batched_nms(xyxy, scores, classes, iou)
        keep[image_index, kept[: max_det or DEFAULT_MAX_DET]] = True
        if max_det is None:
            keep[image_index, kept] |= scores[kept] > MIN_SCORE
    return boxes.filter_by_mask(keep).trim_padding()
