from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from yolonsa.constants import PAD_VALUE
from yolonsa.datasets.loading.batches import BatchLoader
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.loading.lighting import LightingTransfer
from yolonsa.datasets.records import Record


def create_scene(index):
    return cv2.resize(np.random.default_rng(index).integers(40, 200, (24, 40, 3), np.uint8), (160, 96))


def apply_vignette(image):
    across = np.linspace(-1, 1, image.shape[1])[:, None]
    return (image * (1 - 0.6 * across**2) * [1, 0.8, 0.6] + 30).round().astype(np.uint8)


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"{index}.png"), image[..., ::-1])
    return sorted(map(str, directory.iterdir()))


@pytest.fixture
def source(tmp_path):
    return write_images(tmp_path / "source", map(create_scene, range(40)))


def compute_mean_error(a, b):
    return np.abs(a.astype(float) - b).mean()


def test_lighting_generalises_to_unseen_scene(source, tmp_path):
    photos = write_images(tmp_path / "photos", (apply_vignette(create_scene(index)) for index in range(40, 120)))
    image = create_scene(500)
    relit = LightingTransfer.fit(source, photos).apply(image, np.random.default_rng(0))
    assert compute_mean_error(relit, apply_vignette(image)) < 5 < 15 < compute_mean_error(image, apply_vignette(image))


def test_equal_lighting_is_near_identity(source, tmp_path):
    lighting = LightingTransfer.fit(source, write_images(tmp_path / "photos", map(create_scene, range(40, 120))))
    assert compute_mean_error(lighting.apply(create_scene(500), np.random.default_rng(0)), create_scene(500)) < 4


def test_brightness_groups_are_not_averaged(source, tmp_path):
    photos = write_images(tmp_path / "photos", (create_scene(index) // (1 + 3 * (index % 2)) for index in range(40)))
    lighting, random = LightingTransfer.fit(source, photos), np.random.default_rng(0)
    assert {round(lighting.apply(create_scene(500), random).mean() / 30) for _ in range(20)} == {1, 4}


@pytest.mark.parametrize("blank", ["source", "photos"])
def test_single_blank_image_keeps_contrast(source, blank, tmp_path):
    black = write_images(tmp_path / "black", [np.zeros((3, 50, 3), np.uint8)])
    lighting = LightingTransfer.fit(*((black, source) if blank == "source" else (source, black)))
    assert lighting.apply(create_scene(500), np.random.default_rng(0)).std() > 1


def test_relight_probability_applies_to_source_only(source, tmp_path):
    photos = write_images(tmp_path / "photos", (create_scene(index) // 4 for index in range(8)))
    streams = {
        "source": list(map(Record.create_unlabelled, source)),
        "unlabelled": list(map(Record.create_unlabelled, photos)),
    }
    with closing(ImageCache(1)) as cache:
        plain = BatchLoader(streams, {"source": 4, "unlabelled": 2}, 80, (64, 96), cache)
        relit = replace(plain, lighting=LightingTransfer.fit(source, photos), relight_probability=0.75)
        before, after = (
            torch.stack([batch.images for batch in loader.iterate_batches(0, 30)]) for loader in (plain, relit)
        )
        assert torch.equal(relit.get_batch(7).images, after[7])
    changed = (before != after).flatten(2).any(2).float()
    assert changed[:, :4].mean() == pytest.approx(0.75, abs=0.1) and not changed[:, 4:].any()
    assert (after[:, :, 48:] == PAD_VALUE).all() and (after[:, :, :, 80:] == PAD_VALUE).all()
