"""Boxes and maps stay aligned with the pixels under every random augmentation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

from yolonsa.adaptation.augmentations.views import (
    AugmentationInput,
    build_heavy_view,
    build_light_view,
    build_plain_view,
)
from yolonsa.adaptation.augmentations.warp import Warp, build_atlas, create_full_windows
from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import IGNORE, PAD_VALUE
from yolonsa.schemes import Stage

BATCH_SHAPE, BATCH_SIZE = (64, 96), 8
NO_COLOUR_JITTER = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0, "hid_colour": 0, "lid_colour": 0}
RANGES = {"scale": 0.5, "hid_scale": 3.5, "lid_scale": 1.5, "lid_shift": 0.25, "focus": 0.5}
VIEW_BUILDERS = {
    "plain": build_plain_view,
    "heavy": build_heavy_view,
    "light": lambda inputs, config: build_light_view(inputs, slice(1, 7), config),
}
RED, GREEN_STEP = 240, 12


def create_config(**overrides):
    return Stage(name="stage", streams={"source": 1}, steps=1, **NO_COLOUR_JITTER | RANGES | overrides)


def create_inputs(seed):
    """Return images of several sizes. An object's red channel is RED, and its green channel encodes a unique class."""
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    images = torch.full((BATCH_SIZE, *BATCH_SHAPE, 3), PAD_VALUE, dtype=torch.uint8)
    sizes = torch.tensor([[96.0, 64], [96, 48], [56, 64], [96, 64]] * 2)
    xyxy, classes = torch.zeros(BATCH_SIZE, 2, 4), torch.full((BATCH_SIZE, 2), PADDING)
    for image, (width, height) in enumerate(sizes.int().tolist()):
        for half in range(min(image, 2)):
            box_width, box_height = random.integers(8, 22, 2)
            left, top = (
                half * width // 2 + random.integers(0, width // 2 - box_width - 3),
                random.integers(height - box_height + 1),
            )
            class_index = 2 * image + half
            images[image, top : top + box_height, left : left + box_width] = torch.tensor(
                [RED, GREEN_STEP * class_index, 0]
            )
            xyxy[image, half], classes[image, half] = (
                torch.tensor([left, top, left + box_width, top + box_height]),
                class_index,
            )
    return AugmentationInput(build_atlas(images), sizes, Boxes(xyxy, classes, torch.ones(BATCH_SIZE, 2)), BATCH_SHAPE)


def compute_box_masks(boxes, margin):
    """Return (B, M, H, W) masks of the pixels whose centres lie in each box, expanded by `margin`."""
    x, y = torch.arange(BATCH_SHAPE[1]) + 0.5, torch.arange(BATCH_SHAPE[0])[:, None] + 0.5
    left, top, right, bottom = boxes.xyxy[..., None, None].unbind(2)
    return (x >= left - margin) & (x <= right + margin) & (y >= top - margin) & (y <= bottom + margin)


@pytest.mark.parametrize(
    ("view_name", "overrides"),
    [
        ("plain", {"mosaic": 0, "fliplr": 0}),
        ("plain", {"mosaic": 0, "fliplr": 1}),
        ("plain", {"mosaic": 1, "fliplr": 0.5}),
        ("heavy", {"mosaic": 0, "hid_flip": True}),
        ("heavy", {"mosaic": 0.7, "hid_flip": True}),
        ("plain", {"mosaic": 0.5, "flipud": 0.5, "translate": 0.2}),
        ("heavy", {"mosaic": 0.5, "flipud": 1, "translate": 0}),
        ("light", {}),
    ],
    ids=str,
)
def test_transformed_boxes_match_object_pixels(view_name, overrides):
    object_count = 0
    for seed in range(15):
        view = VIEW_BUILDERS[view_name](create_inputs(seed), create_config(**overrides))
        red, green, _ = (255 * view.images).unbind(1)
        boxes, is_object = view.boxes, red > RED - 2
        has_class_colour = is_object[:, None] & (
            (green[:, None] - GREEN_STEP * boxes.classes[..., None, None]).abs() < 4
        )
        blur = view.warp.zoom.abs().amax((1, 2))[:, None, None, None] / 2 + 0.01  # half a pixel of the image
        assert has_class_colour[compute_box_masks(boxes, -blur) & boxes.objects[..., None, None]].all(), seed
        explained = compute_box_masks(boxes, blur) & (
            has_class_colour & boxes.objects[..., None, None] | boxes.ignored[..., None, None]
        )
        assert explained.any(1)[is_object].all(), seed
        visible_boxes = boxes.xyxy[boxes.classes != PADDING]
        assert ((visible_boxes >= 0) & (visible_boxes <= torch.tensor([96, 64] * 2))).all()
        object_count += boxes.objects.sum()
    assert object_count > 80


@pytest.mark.parametrize("view_name", ["plain", "heavy"])
def test_rotated_boxes_are_the_bounds_of_object_pixels(view_name):
    config, object_count = create_config(degrees=180, flipud=0.5, translate=0.1, mosaic=0.5, hid_scale=1.5), 0
    for seed in range(10):
        inputs = create_inputs(seed)
        view = VIEW_BUILDERS[view_name](inputs, config)
        red, green, _ = (255 * view.images).unbind(1)
        coverage = (red - PAD_VALUE) / (RED - PAD_VALUE)
        is_present = (view.boxes.classes != PADDING)[..., None, None]
        assert (compute_box_masks(view.boxes, 0.01) & is_present).any(1)[coverage > 0.6].all(), seed
        unclipped = view.warp.transform_coordinates(inputs.boxes.xyxy[view.warp.image_indices]).flatten(1, 2)
        is_whole = view.boxes.objects & (unclipped == view.boxes.xyxy).all(-1)
        masks = compute_box_masks(view.boxes, 0.01)
        for image, index in is_whole.nonzero().tolist():
            expected_green = PAD_VALUE + coverage[image] * (GREEN_STEP * view.boxes.classes[image, index] - PAD_VALUE)
            is_object = masks[image, index] & (coverage[image] > 0.2) & ((green[image] - expected_green).abs() < 1)
            points = is_object.nonzero().flip(1) + 0.5
            assert (torch.cat([points.amin(0), points.amax(0)]) - view.boxes.xyxy[image, index]).abs().max() < 1.6
            object_count += 1
    assert object_count > 40


def test_degrees_and_translate_span_their_ranges_from_the_centre():
    config, offsets, angles = create_config(degrees=30, translate=0.2, mosaic=0), [], []
    for inputs in map(create_inputs, range(10)):
        warp = build_plain_view(inputs, config).warp
        centres = warp.transform_coordinates((inputs.sizes / 2).repeat(1, 2)[warp.image_indices][:, :, None])
        offsets.append(centres[:, 0, 0, :2] / torch.tensor([96, 64]) - 0.5)
        angles.append(warp.angle.rad2deg())
    for values, limit in ((torch.cat(offsets), 0.2), (torch.cat(angles), 30)):
        assert -limit <= values.min() < -0.9 * limit and 0.9 * limit < values.max() <= limit


@pytest.mark.parametrize("view_name", VIEW_BUILDERS)
def test_bound_keys_of_zero_leave_geometry_unchanged(view_name):
    config = create_config(scale=0, fliplr=0, translate=0, mosaic=0, bound_keys=["scale", "fliplr"])
    inputs = create_inputs(0)
    warp = VIEW_BUILDERS[view_name](inputs, config).warp
    is_full_size = (inputs.sizes[warp.image_indices[:, 0]] == torch.tensor([96, 64])).all(1)
    assert (warp.zoom == 1).all() and (warp.shift[is_full_size, 0] == 0).all()


@pytest.mark.parametrize("view_name", VIEW_BUILDERS)
@pytest.mark.parametrize(("bound_keys", "max_rgb_change"), [(["hsv_h"], 1), (["hsv_h", "hsv_s", "hsv_v"], 0.01)])
def test_bound_colour_keys_keep_orange_orange(view_name, bound_keys, max_rgb_change):
    orange = torch.tensor([240, 128, 16], dtype=torch.uint8)
    inputs = replace(create_inputs(0), atlas=build_atlas(orange.expand(BATCH_SIZE, *BATCH_SHAPE, 3)))
    keys = {"hsv_s": 0.7, "hsv_v": 0.4, "hid_colour": 1, "lid_colour": 1, "scale": 0, "hid_scale": 1}
    config = create_config(**keys | dict.fromkeys(bound_keys, 0), bound_keys=bound_keys, mosaic=0, translate=0)
    colours = torch.cat([VIEW_BUILDERS[view_name](inputs, config).images[..., 16:48, 30:66] for _ in range(5)])
    red, green, blue = (colours := colours.mean((2, 3))).T
    assert ((green - blue) / (red - blue) - 0.5).abs().max() < 0.03  # the hue, in sixths of a turn
    assert (colours - orange / 255).abs().max() < max_rgb_change


def test_flip_and_mosaic_probabilities_of_0_and_1_are_exact():
    def sample_warp(**overrides):
        return build_plain_view(create_inputs(0), create_config(**overrides)).warp

    def list_tile_counts(warp):
        return (warp.window[..., 2:] > warp.window[..., :2]).all(-1).sum(1).unique().tolist()

    assert (sample_warp(fliplr=1).zoom[..., 0] < 0).all()
    assert (sample_warp(fliplr=0).zoom > 0).all()
    assert (sample_warp(fliplr=0, flipud=1).zoom.sign() == torch.tensor([1, -1])).all()
    assert (build_heavy_view(create_inputs(0), create_config(hid_flip=False)).warp.zoom > 0).all()
    assert (list_tile_counts(sample_warp(mosaic=0)), list_tile_counts(sample_warp(mosaic=1))) == ([1], [4])
    assert sample_warp(mosaic=0).image_indices[:, 0].sort().values.tolist() == list(range(BATCH_SIZE))


@pytest.mark.parametrize(
    ("view_name", "low", "high"), [("plain", 0.5, 1.5), ("heavy", 1 / 3.5, 3.5), ("light", 1, 1.5)]
)
def test_zoom_factors_span_the_configured_range(view_name, low, high):
    zooms = torch.cat(
        [VIEW_BUILDERS[view_name](create_inputs(seed), create_config()).warp.zoom.abs().flatten() for seed in range(10)]
    )
    assert low <= zooms.min() < 1.3 * low
    assert high / 1.3 < zooms.max() <= high


@pytest.mark.parametrize("stride", [4, 8, 16])
def test_unwarped_light_view_maps_match_unaugmented_maps(stride):
    """Pixel values encode their coordinates, so an average-pooled map gives the source position of each cell."""
    rows, columns = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    images = torch.stack([2 * columns, 3 * rows, rows], -1).byte().expand(BATCH_SIZE, -1, -1, -1)
    expected = avg_pool2d(images[1:7].permute(0, 3, 1, 2).float(), stride)
    for seed in range(10):
        inputs = create_inputs(seed)
        view = VIEW_BUILDERS["light"](
            AugmentationInput(build_atlas(images), inputs.sizes, inputs.boxes, BATCH_SHAPE), create_config()
        )
        maps = avg_pool2d(255 * view.images, stride)
        centres = stride * (torch.stack([columns, rows], -1)[: 64 // stride, : 96 // stride] + 0.5)
        warped, size = centres * view.warp.zoom[:, None] + view.warp.shift[:, None], torch.tensor([96, 64])
        assert torch.equal(view.warp.compute_valid_mask(maps, BATCH_SHAPE), ((warped >= 0) & (warped <= size)).all(-1))
        inner = ((warped >= stride * 1.5) & (warped <= size - stride * 1.5)).all(-1)[:, None] & (expected > 0)
        inner[..., [0, -1]] = inner[..., [0, -1], :] = False
        assert inner.any()
        assert (view.warp.unwarp_maps(maps, BATCH_SHAPE) - expected)[inner].abs().max() < 0.8  # under half a pixel


def test_truncated_and_thin_objects_are_ignored_and_invisible_ones_are_padding():
    xyxy = torch.tensor([[[40.0, 0, 60, 20], [88, 0, 108, 20], [92, 0, 112, 20], [100, 0, 120, 20], [0, 0, 2, 20]]])
    zoom = torch.ones(1, 1, 2)
    warp = Warp(torch.zeros(1, 1, dtype=torch.long), zoom, 0 * zoom, create_full_windows(1, BATCH_SHAPE, zoom))
    warped = warp.transform_boxes(Boxes(xyxy, torch.ones(1, 5, dtype=torch.long), torch.ones(1, 5)))
    assert warped.classes.tolist() == [[1, 1, IGNORE, PADDING, IGNORE]]
    assert warped.xyxy[0, 1].tolist() == [88, 0, 96, 20]


@pytest.mark.parametrize("view_name", VIEW_BUILDERS)
def test_colour_jitter_stays_in_range_and_preserves_boxes(view_name):
    strong = dict.fromkeys(NO_COLOUR_JITTER, 1)
    unchanged, changed = (
        VIEW_BUILDERS[view_name](create_inputs(0), create_config(**overrides)) for overrides in ({}, strong)
    )
    assert 0 <= changed.images.min() <= changed.images.max() <= 1
    assert (changed.images - unchanged.images).abs().mean() > 0.02
    torch.testing.assert_close(vars(changed.boxes), vars(unchanged.boxes))


def test_light_view_noise_does_not_depend_on_the_image_index():
    inputs = create_inputs(0)
    gray = replace(inputs, atlas=torch.zeros_like(inputs.atlas))
    config = create_config(lid_colour=1)
    views = torch.stack([build_light_view(gray, slice(2), config).images for _ in range(100)])
    is_noisy = views[:, :, 0, 8:-8, 8:-8].std((2, 3)) > 1e-4
    assert is_noisy.float().mean(0).tolist() == pytest.approx([0.5, 0.5], abs=0.2)


def test_zero_strength_preserves_colours():
    inputs = create_inputs(0)
    white = AugmentationInput(
        build_atlas(torch.full((BATCH_SIZE, *BATCH_SHAPE, 3), 255, dtype=torch.uint8)),
        inputs.sizes,
        inputs.boxes,
        BATCH_SHAPE,
    )
    assert build_light_view(white, slice(None), create_config(lid_shift=0)).images.min() > 0.99


@pytest.mark.parametrize("overrides", [{}, {"degrees": 180, "flipud": 0.5, "translate": 0.2}], ids=str)
def test_each_mosaic_tile_keeps_the_annotated_classes_of_its_image(overrides):
    images = torch.tensor([0, 255], dtype=torch.uint8).repeat(4)[:, None, None, None].expand(-1, 32, 32, 3)
    annotated = torch.tensor([[[True, False]], [[True, True]]]).repeat(4, 1, 1)
    tiles = torch.tensor([0.0, 0, 32, 32]).expand(8, 1, 4)
    boxes = Boxes(tiles, torch.zeros(8, 1, dtype=torch.long), torch.ones(8, 1), tiles, annotated)
    inputs = AugmentationInput(build_atlas(images), torch.full((8, 2), 32.0), boxes, (32, 32))
    torch.manual_seed(0)
    view = build_plain_view(inputs, create_config(scale=0, **overrides))
    pixels = torch.cartesian_prod(torch.arange(32), torch.arange(32)).flip(1) + 0.5
    is_white, is_black = view.images[:, 0].flatten(1) > 0.5, view.images[:, 0].flatten(1) < 0.4  # the rest is padding
    is_annotated = view.boxes.find_annotated_classes(pixels)[..., 1]
    assert is_annotated[is_white].all() and not is_annotated[is_black].any()
    assert (is_white | is_black).float().mean() >= (0.7 if overrides else 1)
    assert (is_white.any(1) & ~is_white.all(1)).any()
