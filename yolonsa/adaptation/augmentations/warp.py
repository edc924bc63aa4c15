"""Zoom, flip, rotation, crop and mosaic as one `grid_sample` call on a batch, on any device."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad
from torchvision.ops import box_area

from yolonsa.boxes import Boxes
from yolonsa.constants import IGNORE, PAD_VALUE

MIN_VISIBLE_FRACTION = 0.35  # of an object's area; below it the object becomes an ignored region
MIN_SIDE_PIXELS = 3.0  # an object with a shorter side becomes an ignored region
OUT_OF_BOUNDS = -2.0  # a normalised coordinate at which grid_sample returns 0


def build_atlas(images: Tensor) -> Tensor:
    """Stack a batch vertically, so that one `grid_sample` call can read from every image.

    Args:
        images: (B, H, W, 3) uint8.

    Returns:
        (1, 3, B * H, W) values of (pixel - PAD_VALUE) / 255, so that zero padding has the padding colour.
    """
    return images.flatten(0, 1)[None].float().sub_(PAD_VALUE).div_(255).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Warp:
    """The geometric transform of N views of T tiles each. A tile maps point p of its image to `zoom * p + shift`.

    Attributes:
        image_indices: (N, T) batch index of each tile's image.
        zoom: (N, T, 2) x and y scale. A negative scale is a flip.
        shift: (N, T, 2) x and y translation, in pixels.
        window: (N, T, 4) corners of the region of the view that each tile fills.
        angle: (N, T) rotation of each tile's content about the centre of its window, in radians, applied last. The
            windows stay rectangles. None for no rotation, which `unwarp_maps` and `compute_valid_mask` require.
    """

    image_indices: Tensor
    zoom: Tensor
    shift: Tensor
    window: Tensor
    angle: Tensor | None = None

    def warp_images(
        self, atlas: Tensor, batch_shape: tuple[int, int], view_shape: tuple[int, int] | None = None
    ) -> Tensor:
        """Resample the views from the atlas.

        Args:
            atlas: (1, 3, B * H, W), from `build_atlas`.
            batch_shape: H and W.
            view_shape: h and w. By default `batch_shape`.

        Returns:
            (N, 3, h, w) views, with the value range of `atlas`.
        """
        height, width = batch_shape
        rows, columns = (torch.arange(side, device=atlas.device) + 0.5 for side in view_shape or batch_shape)
        zoom, shift, window = self.zoom[..., None], self.shift[..., None], self.window[..., None]
        in_columns = ((columns >= window[:, :, 0]) & (columns < window[:, :, 2])).float()
        in_rows = ((rows >= window[:, :, 1]) & (rows < window[:, :, 3])).float()

        def normalise_rows(y: Tensor, image_indices: Tensor) -> Tensor:
            atlas_y = (y.clamp(0.5, height - 0.5) + image_indices * height) * 2 / atlas.shape[2] - 1
            return atlas_y.where((y >= 0) & (y <= height), OUT_OF_BOUNDS)

        if self.angle is None:
            x = (columns - shift[:, :, 0]) / zoom[:, :, 0] * 2 / width - 1
            y = normalise_rows((rows - shift[:, :, 1]) / zoom[:, :, 1], self.image_indices[..., None])
            # A tile's grid is an outer product of a row part and a column part, so tiles that do not overlap are one
            # matrix product.
            zeros = torch.zeros_like(x)
            row_factors = torch.stack([in_rows, in_rows * y], 2)
            column_factors = torch.stack(
                [torch.stack([in_columns * x, zeros], -1), torch.stack([zeros, in_columns], -1)], 2
            )
            grid = (row_factors.flatten(1, 2).mT @ column_factors.flatten(1, 2).flatten(2)).unflatten(2, (-1, 2))
        else:
            # A tile's source point is the sum of a column part and a row part. A third channel holds the image index.
            column_part = self._rotate_in_windows(pad(columns[:, None], (0, 1)), -self.angle) - self.shift[:, :, None]
            row_part = rotate_points(pad(rows[:, None], (1, 0)), -self.angle[..., None])
            column_part, row_part = column_part / zoom.mT, row_part / zoom.mT
            column_part = torch.cat([column_part, (self.image_indices[..., None] * in_columns)[..., None]], -1)
            source = torch.einsum("nth,ntwc->nhwc", in_rows, in_columns[..., None] * column_part)
            source[..., :2] += torch.einsum("nthc,ntw->nhwc", in_rows[..., None] * row_part, in_columns)
            x, y, image_indices = source.unbind(-1)
            grid = torch.stack([x * 2 / width - 1, normalise_rows(y, image_indices)], -1)
        return grid_sample(atlas.expand(len(grid), -1, -1, -1), grid, align_corners=False)

    def _rotate_in_windows(self, points: Tensor, angle: Tensor) -> Tensor:
        """Rotate (P, 2) or (N, T, P, 2) `points` by (N, T) `angle` about the windows' centres, giving (N, T, P, 2)."""
        centres = (self.window[:, :, None, :2] + self.window[:, :, None, 2:]) / 2
        return rotate_points(points - centres, angle[..., None]) + centres

    def transform_coordinates(self, xyxy: Tensor) -> Tensor:
        """Map (N, T, M, 4) corners from each tile's image to the view, unclipped. A rotated box gives its bounds."""
        corners = xyxy.unflatten(-1, (2, 2)) * self.zoom[:, :, None, None] + self.shift[:, :, None, None]
        if self.angle is not None:
            corners = torch.cat([corners, torch.stack([corners[..., 0], corners[..., 1].flip(3)], -1)], 3)
            corners = self._rotate_in_windows(corners.flatten(2, 3), self.angle).unflatten(2, (-1, 4))
        return torch.cat([corners.amin(3), corners.amax(3)], -1)

    def transform_boxes(self, boxes: Boxes) -> Boxes:
        """Map labels to the views and clip them to their tiles.

        Args:
            boxes: (B, M) labels of the unaugmented batch, whose images have one tile each.

        Returns:
            (N, T * M) labels. A box outside its tile becomes padding. An object below `MIN_VISIBLE_FRACTION` or
            `MIN_SIDE_PIXELS` becomes an ignored region.
        """
        unclipped = self.transform_coordinates(boxes.xyxy[self.image_indices])
        clipped = _intersect_boxes(unclipped, self.window[:, :, None])
        area = box_area(clipped)
        classes = boxes.classes[self.image_indices]
        should_ignore = (area < MIN_VISIBLE_FRACTION * box_area(unclipped)) | (
            (clipped[..., 2:] - clipped[..., :2]).amin(-1) < MIN_SIDE_PIXELS
        )
        classes = classes.masked_fill(should_ignore & (classes >= 0), IGNORE)
        warped = Boxes(clipped.flatten(1, 2), classes.flatten(1), boxes.scores[self.image_indices].flatten(1))
        if boxes.box_weights is not None:
            warped = replace(warped, box_weights=boxes.box_weights[self.image_indices].flatten(1))
        if boxes.annotated is not None:
            warped = replace(warped, tiles=self.window, annotated=boxes.annotated[self.image_indices, 0])
        return warped.filter_by_mask(area.flatten(1) > 0)

    def unwarp_maps(self, maps: Tensor, batch_shape: tuple[int, int]) -> Tensor:
        """Resample the maps of single-tile views onto the grid of the unaugmented images.

        Args:
            maps: (N, C, h, w) maps that span the views.
            batch_shape: Image height and width.

        Returns:
            (N, C, h, w) float32 maps. They are valid where `compute_valid_mask` is true.
        """
        return grid_sample(
            maps.float(), self._build_unwarp_grid(maps, batch_shape), padding_mode="border", align_corners=False
        )

    def compute_valid_mask(self, maps: Tensor, batch_shape: tuple[int, int]) -> Tensor:
        """Find the cells of the unaugmented images whose centres lie inside their single-tile views.

        Args:
            maps: (N, C, h, w). Only its shape and device are used.
            batch_shape: Image height and width.

        Returns:
            An (N, h, w) mask.
        """
        return self._build_unwarp_grid(maps, batch_shape).abs().amax(-1) <= 1

    def _build_unwarp_grid(self, maps: Tensor, batch_shape: tuple[int, int]) -> Tensor:
        """Return the (N, h, w, 2) normalised view coordinates of the cell centres of the unaugmented images."""
        axes = []
        for axis, (cell_count, side) in enumerate(zip(maps.shape[:1:-1], batch_shape[::-1], strict=True)):
            centres = (torch.arange(cell_count, device=maps.device) + 0.5) / cell_count
            axes.append((centres * self.zoom[:, :, axis] + self.shift[:, :, axis] / side) * 2 - 1)
        return torch.stack(torch.broadcast_tensors(axes[0][:, None], axes[1][:, :, None]), -1)


def rotate_points(points: Tensor, angle: Tensor) -> Tensor:
    """Rotate (..., 2) `points` about the origin by the broadcastable (...) `angle`, in radians."""
    (x, y), cosine, sine = points.unbind(-1), angle.cos(), angle.sin()
    return torch.stack([cosine * x - sine * y, sine * x + cosine * y], -1)


def _intersect_boxes(first: Tensor, second: Tensor) -> Tensor:
    top_left = first[..., :2].maximum(second[..., :2])
    return torch.cat([top_left, first[..., 2:].minimum(second[..., 2:]).maximum(top_left)], -1)


def create_full_windows(count: int, batch_shape: tuple[int, int], reference: Tensor) -> Tensor:
    """Return (count, 1, 4) windows that fill the view, with the dtype and device of `reference`."""
    return pad(create_size_tensor(batch_shape, reference), (2, 0)).expand(count, 1, 4)


def create_size_tensor(batch_shape: tuple[int, int], reference: Tensor) -> Tensor:
    """Return the (2,) width and height, created on the device of `reference` to avoid a blocking copy."""
    return torch.stack([reference.new_full((), batch_shape[1]), reference.new_full((), batch_shape[0])])
