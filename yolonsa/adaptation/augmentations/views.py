"""The student's views: plain augmentation, and NSA's heavy (HID) and light (LID) image disturbances."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from yolonsa.adaptation.augmentations.colour import apply_colour_jitter, apply_texture_jitter
from yolonsa.adaptation.augmentations.warp import Warp, create_full_windows, create_size_tensor, rotate_points
from yolonsa.boxes import Boxes
from yolonsa.constants import PAD_VALUE
from yolonsa.schemes import Stage

FINEST_STRIDE = 8


@dataclass(frozen=True)
class AugmentationInput:
    """The unaugmented batch that views are sampled from.

    Attributes:
        atlas: (1, 3, B * H, W), from `build_atlas`.
        sizes: (B, 2) width and height of each image without its padding.
        boxes: (B, M) labels and pseudo-labels.
        batch_shape: H and W.
        crop_shape: The height and width of the plain and heavy views, if they are smaller than `batch_shape`.
        zoom_factors: (B,) multipliers of each image's zoom in those views, or None if all are 1.
    """

    atlas: Tensor
    sizes: Tensor
    boxes: Boxes
    batch_shape: tuple[int, int]
    crop_shape: tuple[int, int] | None = None
    zoom_factors: Tensor | None = None

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return uniform samples in [0, 1) of `shape`, on the device of the atlas."""
        return torch.rand(shape, device=self.atlas.device)


@dataclass(frozen=True)
class View:
    """An augmented batch.

    Attributes:
        images: (N, 3, H, W) in [0, 1].
        boxes: The labels, in the coordinates of `images`.
        warp: The geometric transform from the unaugmented batch.
    """

    images: Tensor
    boxes: Boxes
    warp: Warp


def build_plain_view(inputs: AugmentationInput, config: Stage) -> View:
    """Apply YOLO's standard augmentation: mosaic, zoom, flip, rotation, translation and HSV jitter.

    Args:
        inputs: B unaugmented images.
        config: Supplies the keys of `SharedViewConfig` and `PlainViewConfig`.

    Returns:
        A view of B images.
    """
    warp = _sample_mosaic_warp(inputs, _sample_uniform_zoom(inputs, config.scale), config.fliplr, config)
    views = warp.warp_images(inputs.atlas, inputs.batch_shape, inputs.crop_shape)
    images = apply_colour_jitter(views, config.hsv_h, config.hsv_s, config.hsv_v, keep_hue="hsv_h" in config.bound_keys)
    return View(images, warp.transform_boxes(inputs.boxes), warp)


def build_heavy_view(inputs: AugmentationInput, config: Stage) -> View:
    """Apply HID: mosaic, a zoom whose logarithm has a triangular distribution, flip, and colour and texture jitter.

    Args:
        inputs: B unaugmented images.
        config: Supplies the keys of `SharedViewConfig` and `HeavyViewConfig`. Its `bound_keys` replace the latter.

    Returns:
        A view of B images.
    """
    if "scale" in config.bound_keys:
        zoom = _sample_uniform_zoom(inputs, config.scale)
    else:
        zoom = ((inputs.sample_uniform(2, len(inputs.boxes), 4).sum(0) - 1) * math.log(config.hid_scale)).exp()
    fliplr = config.fliplr if "fliplr" in config.bound_keys else 0.5 * config.hid_flip
    warp = _sample_mosaic_warp(inputs, zoom, fliplr, config)
    views = warp.warp_images(inputs.atlas, inputs.batch_shape, inputs.crop_shape)
    images = _apply_photometric_jitter(views, config.hid_colour, config, lambda _, bound_value: bound_value)
    return View(images, warp.transform_boxes(inputs.boxes), warp)


def build_light_view(inputs: AugmentationInput, image_slice: slice, config: Stage) -> View:
    """Apply LID: a small zoom about the centre, a sub-cell shift, and colour and texture jitter.

    Args:
        inputs: B unaugmented images.
        image_slice: The N images to augment.
        config: Supplies `lid_scale`, `lid_shift` and `lid_colour`. Its `bound_keys` and `translate` limit them.

    Returns:
        A view of N images with one tile each, so that `Warp.unwarp_maps` can align its feature maps.
    """
    image_indices = torch.arange(len(inputs.boxes), device=inputs.atlas.device)[image_slice, None]
    max_zoom, max_offset = config.limit_zoom(config.lid_scale), config.lid_shift * FINEST_STRIDE
    if config.translate is not None:
        max_offset = min(max_offset, config.translate * min(inputs.batch_shape))
    zoom = (1 + (max_zoom - 1) * inputs.sample_uniform(len(image_indices), 1, 1)).expand(-1, 1, 2)
    offset = max_offset * (2 * inputs.sample_uniform(len(image_indices), 1, 2) - 1)
    shift = inputs.sizes[image_indices] / 2 * (1 - zoom) + offset
    warp = Warp(image_indices, zoom, shift, create_full_windows(len(image_indices), inputs.batch_shape, zoom))
    # Texture effects are assigned by index, and each data stream has fixed indices in the batch.
    permutation = inputs.sample_uniform(len(image_indices)).argsort()
    views = warp.warp_images(inputs.atlas, inputs.batch_shape)[permutation]
    images = _apply_photometric_jitter(views, config.lid_colour, config, min)[permutation.argsort()]
    return View(images, warp.transform_boxes(inputs.boxes), warp)


def build_original_view(inputs: AugmentationInput) -> View:
    """Return the B images of `inputs` unchanged, for the detection loss of Eq. 1."""
    image_indices = torch.arange(len(inputs.boxes), device=inputs.atlas.device)[:, None]
    zoom = torch.ones_like(inputs.sizes[:, None])
    warp = Warp(image_indices, zoom, 0 * zoom, create_full_windows(len(zoom), inputs.batch_shape, zoom))
    images = inputs.atlas[0].unflatten(1, (len(zoom), -1)).transpose(0, 1) + PAD_VALUE / 255
    return View(images, warp.transform_boxes(inputs.boxes), warp)


def _apply_photometric_jitter(
    views: Tensor, strength: float, config: Stage, select_amount: Callable[[float, float], float]
) -> Tensor:
    """Jitter colour and texture. `select_amount` chooses between the view's amount and a bound `hsv_*` value."""
    limits = config.colour_limits
    hue, saturation, brightness = (
        amount * strength if limit is None else select_amount(amount * strength, limit)
        for amount, limit in zip((0.1, 0.8, 0.4), limits, strict=True)
    )
    is_bound = any(limit is not None for limit in limits)
    contrast = 0.0 if is_bound else 0.5 * strength
    images = apply_colour_jitter(views, hue, saturation, brightness, contrast, keep_hue=limits[0] is not None)
    return apply_texture_jitter(images, strength, keep_colours=is_bound)


def _sample_uniform_zoom(inputs: AugmentationInput, scale: float) -> Tensor:
    return 1 + scale * (2 * inputs.sample_uniform(len(inputs.boxes), 4) - 1)


def _sample_mosaic_warp(inputs: AugmentationInput, zoom: Tensor, flip_probability: float, config: Stage) -> Warp:
    """Sample a mosaic for the (N, 4) `zoom` factors. With probability 1 - `mosaic` the first tile fills the view."""
    view_count = len(zoom)
    size = create_size_tensor(inputs.crop_shape or inputs.batch_shape, zoom)
    # Each tile index gets a permutation of the batch, so that a mosaic mixes the data streams.
    image_indices = inputs.sample_uniform(view_count, 4).argsort(0)
    if inputs.zoom_factors is not None:
        zoom = zoom * inputs.zoom_factors[image_indices]
    flip_sign = 1 - 2 * (inputs.sample_uniform(view_count, 4) < flip_probability)
    # An augmentation that is off draws no random numbers, so it does not change the draws of the others.
    vertical_sign = 1 - 2 * (inputs.sample_uniform(view_count, 4) < config.flipud) if config.flipud else 1
    zoom = torch.stack([zoom * flip_sign, zoom * vertical_sign], -1)

    split = (size * (0.25 + 0.5 * inputs.sample_uniform(view_count, 1, 2))).round()
    is_mosaic = inputs.sample_uniform(view_count, 1, 1) < config.mosaic
    split = split.where(is_mosaic, size)
    quadrant = torch.arange(4, device=zoom.device)
    is_after_split = torch.stack([quadrant % 2, quadrant // 2], -1).bool()
    tile_min, tile_max = split * is_after_split, size.where(is_after_split, split)

    objects = inputs.boxes.objects[image_indices]
    object_indices = (inputs.sample_uniform(*objects.shape) + objects).argmax(-1)
    box, has_object = inputs.boxes.xyxy[image_indices, object_indices], objects.any(-1, keepdim=True)
    centre = (box[..., :2] + box[..., 2:]) / 2

    # Map an object centre, or a random point, into the tile. Then clamp the shift to maximise the tile's coverage.
    sizes = inputs.sizes[image_indices]
    fractions = inputs.sample_uniform(view_count, 4, 2)
    focused = has_object & (inputs.sample_uniform(view_count, 4, 1) < config.focus)
    source_point = centre.where(focused, sizes * fractions.where(zoom > 0, 1 - fractions))
    target_point = tile_min + (tile_max - tile_min) * (0.15 + 0.7 * fractions).where(focused, fractions)
    flip_offset = (zoom * sizes).clamp(max=0)
    covering_shift = tile_max - (zoom * sizes).abs()
    min_shift, max_shift = tile_min.minimum(covering_shift), tile_min.maximum(covering_shift)
    shift = (target_point - zoom * source_point + flip_offset).clamp(min_shift, max_shift) - flip_offset

    angle = None
    if config.degrees:
        angle = math.radians(config.degrees) * (2 * inputs.sample_uniform(view_count, 4) - 1)
    if config.translate is not None:
        if inputs.crop_shape is None:  # as in Ultralytics, a single whole image is shifted from the centre
            shift = shift.where(is_mosaic, (size - zoom * sizes) / 2)
        offset = config.translate * (tile_max - tile_min) * (2 * inputs.sample_uniform(view_count, 4, 2) - 1)
        shift = shift + (offset if angle is None else rotate_points(offset, -angle))
    return Warp(image_indices, zoom, shift, torch.cat([tile_min, tile_max], -1), angle)
