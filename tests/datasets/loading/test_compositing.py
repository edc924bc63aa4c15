"""Renders with a transparent background."""

from dataclasses import replace

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image

from yolonsa import YolonsaError
from yolonsa.constants import IGNORE, PAD_VALUE
from yolonsa.datasets.analysis.histograms import compute_image_histograms
from yolonsa.datasets.analysis.transparency import measure_transparent_fraction
from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.io.tiles import Tile, create_tile_path
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.loading.colour_limits import ColourLimits
from yolonsa.datasets.loading.compositing import Compositor, shuffle_cells
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.lighting import LightingTransfer
from yolonsa.datasets.loading.pasting import extract_cutouts
from yolonsa.datasets.records import Record

OBJECT_COLOUR, PHOTO_COLOUR = (200, 100, 50), (10, 60, 10)
OBJECT_BOX = np.float32([[16, 16, 40, 40]]) / 64


def draw_render(hidden_colour=(0, 0, 0)):
    """Return 64 x 64 RGBA pixels of a disc in OBJECT_BOX."""
    return cv2.circle(np.full((64, 64, 4), (*hidden_colour, 0), np.uint8), (28, 28), 11, (*OBJECT_COLOUR, 255), -1)


@pytest.fixture
def write_record(tmp_path):
    def write(name, pixels, boxes=OBJECT_BOX):
        if name.endswith(".heic"):
            pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / name, quality=95)
        else:
            Image.fromarray(pixels).save(tmp_path / name, lossless=True, exact=True, quality=100)
        return Record(str(tmp_path / name), boxes, np.zeros(len(boxes), np.int16))

    return write


@pytest.fixture
def create_loader():
    cache = ImageCache(1)
    yield lambda record, **keys: BatchLoader({"source": [record]}, {"source": 16}, 64, (64, 64), cache, **keys)
    cache.close()


@pytest.fixture
def photo(write_record):
    return write_record("photo.png", np.full((48, 64, 3), PHOTO_COLOUR, np.uint8), np.float32([[0.75, 0.5, 1, 1]]))


@pytest.mark.parametrize("suffix", ["png", "webp", "tif", "avif", "heic"])
def test_hidden_pixels_are_grey_and_edges_blend(write_record, suffix):
    pixels = draw_render(hidden_colour=(0, 255, 255))
    pixels[48:] = (*OBJECT_COLOUR, 128)
    image = read_image(write_record(f"a.{suffix}", pixels).image)
    expected = [[PAD_VALUE] * 3, OBJECT_COLOUR, np.add(OBJECT_COLOUR, PAD_VALUE) / 2]
    assert image[[2, 28, 58], 28] == pytest.approx(np.array(expected), abs=5)


def test_16_bit_and_palette_renders_keep_their_alpha(tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), cv2.cvtColor(draw_render(), cv2.COLOR_RGBA2BGRA).astype(np.uint16) * 257)
    Image.fromarray(draw_render()).quantize(2).save(tmp_path / "palette.png")
    for name in ("deep.png", "palette.png"):
        assert (read_image(str(tmp_path / name), keep_alpha=True)[..., 3] == draw_render()[..., 3]).all()


def test_nothing_depends_on_the_hidden_colours(write_record, create_loader, photo):
    def collect_arrays(record):
        lighting = LightingTransfer.fit([record.image], [photo.image])
        loader = create_loader(record, compositor=Compositor([photo]), lighting=lighting, relight_probability=0.5)
        [cutout] = extract_cutouts([record], 48)
        histograms = compute_image_histograms([record.image])
        return read_image(record.image, 20), loader.get_batch(0).images.numpy(), cutout.pixels, histograms

    first, second = (write_record(f"{level}.png", draw_render([level] * 3)) for level in (0, 255))
    assert all(map(np.array_equal, collect_arrays(first), collect_arrays(second), strict=True))


@pytest.mark.parametrize("alpha", [255, 200, 0])
@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_alpha_that_hides_no_background_has_no_effect(write_record, create_loader, photo, alpha, suffix):
    colours = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    rgba = write_record(f"rgba.{suffix}", np.dstack([colours, np.full((64, 64), alpha, np.uint8)]))
    rgb = write_record(f"rgb.{suffix}", colours)
    keys = {"lighting": LightingTransfer.fit([rgba.image], [photo.image]), "relight_probability": 0.5}
    expected = create_loader(rgb, **keys).get_batch(3).images
    assert create_loader(rgba, compositor=Compositor([photo]), **keys).get_batch(3).images.equal(expected)
    assert measure_transparent_fraction([rgba, rgb]) == 0


def test_backgrounds_are_photos_and_generated_and_follow_seed_and_step(write_record, create_loader, photo):
    loader = create_loader(write_record("a.png", draw_render()), compositor=Compositor([photo]))
    batch = loader.get_batch(5)
    images = batch.images.numpy()
    is_photo = (images[:, :8] == PHOTO_COLOUR).all((1, 2, 3))
    assert 8 <= is_photo.sum() < 16 and (images[:, 28, 28] == OBJECT_COLOUR).all()
    assert len({image.tobytes() for image in images[~is_photo]}) == (~is_photo).sum()
    assert (batch.boxes.ignored.sum(1).numpy() == is_photo).all() and (batch.boxes.objects.sum(1) == 1).all()
    assert batch.boxes.xyxy[batch.boxes.classes == IGNORE][0].tolist() == [48, 32, 64, 64]
    assert replace(loader).get_batch(5).images.equal(batch.images)
    for other in (loader.get_batch(6), replace(loader, seed=1).get_batch(5)):
        assert not other.images.equal(batch.images)


def test_tile_of_a_render_is_composited(write_record, create_loader):
    record = write_record("a.png", draw_render())
    images = create_loader(replace(record, image=create_tile_path(record.image, Tile(0, 0, 32)))).get_batch(0).images
    assert (images[:, 56, 56].numpy() == OBJECT_COLOUR).all() and len(images[:, 0, 0].unique(dim=0)) > 8


def test_object_in_an_unlabelled_photo_is_cut_apart(write_record, create_loader):
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[8:40, 8:40] = 255
    assert np.array_equal(np.sort(shuffle_cells(pixels, np.random.default_rng(0)), None), np.sort(pixels, None))
    compositor = Compositor([Record.create_unlabelled(write_record("photo.png", pixels).image)])
    empty_render = write_record("a.png", np.zeros((64, 64, 4), np.uint8), OBJECT_BOX[:0])
    is_white = (create_loader(empty_render, compositor=compositor).get_batch(0).images.numpy() == 255).all(3)
    assert (is_white.sum((1, 2)) == 32 * 32).sum() >= 8 and is_white[:, 8:40, 8:40].mean((1, 2)).max() < 0.6


def test_relighting_tints_the_object_alone_within_the_colour_limits(write_record, create_loader, photo):
    record = write_record("a.png", draw_render())
    keys = {"lighting": LightingTransfer.fit([record.image], [photo.image]), "relight_probability": 1}
    images = create_loader(record, compositor=Compositor([photo]), **keys).get_batch(0).images.numpy()
    red, green, _ = images[(images[:, 0, 0] == PHOTO_COLOUR).all(1)][0, 28, 28]
    assert red < green < OBJECT_COLOUR[1]
    images = create_loader(record, compositor=Compositor([photo], ColourLimits(0, 0, 0)), **keys).get_batch(0).images
    assert images[:, 28, 28].numpy() == pytest.approx(np.tile(OBJECT_COLOUR, (16, 1)), abs=1)


def test_lighting_is_fitted_to_opaque_renders_alone(write_record, photo):
    opaque, transparent = write_record("a.png", draw_render()[..., :3]), write_record("b.png", draw_render())
    expected = LightingTransfer.fit([opaque.image], [photo.image])
    assert np.array_equal(
        LightingTransfer.fit([opaque.image, transparent.image], [photo.image]).offsets, expected.offsets
    )


def test_cutout_has_the_alpha_of_its_render_and_no_dark_fringe(write_record):
    [cutout] = extract_cutouts([write_record("a.png", draw_render())], 64)
    assert (cutout.pixels[..., 3] == draw_render()[16:40, 16:40, 3]).all() and (
        cutout.pixels[..., :3] == OBJECT_COLOUR
    ).all()


def test_inverted_alpha_is_refused_but_a_hollow_object_is_not(write_record):
    inverted = draw_render()
    inverted[..., 3] = 255 - inverted[..., 3]
    with pytest.raises(YolonsaError, match=r"a\.png hides the labelled objects"):
        measure_transparent_fraction([write_record("a.png", inverted)])
    ring = cv2.circle(draw_render(), (28, 28), 10, (0, 0, 0, 0), -1)
    assert measure_transparent_fraction([write_record("ring.png", ring)]) == 1
