import pickle

import cv2
import numpy as np
import pytest

from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.io.intensity import attach_intensity_ranges
from yolonsa.datasets.splits.selection import select_splits


def write_ramp(path, low, high, channels=1, peak=None, dtype=np.uint16):
    pixels = np.linspace(low, high, 48 * 64 * channels).reshape(48, 64, channels).astype(dtype)
    pixels[0, 0] = peak or low
    path.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(path), pixels)
    return str(path)


def test_dataset_has_one_scale_per_sensor(load_target, tmp_path):
    write_ramp(tmp_path / "photos/a.png", 0, 4000, 3, peak=4095)
    write_ramp(tmp_path / "photos/b.png", 0, 4000, 3, peak=4096)
    write_ramp(tmp_path / "photos/dim.png", 0, 1000, 3)
    write_ramp(tmp_path / "photos/thermal.tif", 7800, 8200)
    splits = select_splits(load_target({}), {"unlabelled"})
    images = [read_image(record.image) for record in pickle.loads(pickle.dumps(splits.streams["unlabelled"]))]
    assert [image.mean() for image in images] == pytest.approx([124.5, 124.5, 31.1, 127.5], abs=3)
    assert len(np.unique(images[3])) == 256
    assert splits.intensity_ranges["colour"] == [0, 4095]


def test_stored_ranges_replace_measured_ones(tmp_path):
    image = write_ramp(tmp_path / "a.png", 7800, 8000)
    means = [read_image(*attach_intensity_ranges([image], ranges)).mean() for ranges in ({}, {"grey": [7800, 8200]})]
    assert means == pytest.approx([127.5, 63.75], abs=3)


def test_floating_point_temperatures_keep_contrast(tmp_path):
    assert len(np.unique(read_image(write_ramp(tmp_path / "a.tif", 20, 37, dtype=np.float32)))) == 256
