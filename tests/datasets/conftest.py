import json
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from yolonsa.datasets.data_file import load_data


@pytest.fixture(scope="session")
def write_image(tmp_path_factory):
    """Write an image. Two are similar only with the same `scene` seed, which defaults to a hash of the path."""

    def write(path, scene=None, size=(64, 48), gain=1.0):
        # The test's tmp_path differs between runs, so it is excluded from the seed.
        relative_path = "/".join(path.relative_to(tmp_path_factory.getbasetemp()).parts[1:])
        rng = np.random.default_rng(zlib.crc32(relative_path.encode()) if scene is None else scene)
        pixels = cv2.resize(rng.integers(0, 256, (12, 12, 3), np.uint8), size)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * gain).astype(np.uint8)).save(path)
        return path

    return write


@pytest.fixture(scope="session")
def write_file():
    """Write text or bytes unchanged, creating parent directories."""

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def write_tree(tmp_path, write_image, write_file, isolated_cache):
    """Write files under tmp_path: an image for None, JSON for a dict or list, and otherwise the text."""

    def write(files):
        for name, content in files.items():
            if content is None:
                write_image(tmp_path / name)
            else:
                write_file(tmp_path / name, json.dumps(content) if isinstance(content, dict | list) else content)

    return write


@pytest.fixture
def load_target(tmp_path, write_tree):
    """Write files as `write_tree` does, and open a path under tmp_path as the target of a crate and drum model."""

    def load(files, path="photos"):
        write_tree(files)
        return load_data(None, str(tmp_path / path), names=["crate", "drum"])

    return load


@pytest.fixture
def read_boxes(tmp_path, load_target):
    """Return the (class, left, top, right, bottom) rows of each labelled 64 x 48 image, by relative path."""

    def read(files, path="photos"):
        target = load_target(files, path).target
        return {
            record.image.removeprefix(f"{tmp_path}/"): [
                (index, *box)
                for index, box in zip(
                    record.classes.tolist(), (record.boxes * (64, 48, 64, 48)).round(2).tolist(), strict=True
                )
            ]
            for split in ("train", "val")
            for record in target.read_split(split).labelled
        }

    return read


@pytest.fixture(scope="session")
def create_coco():
    """Return COCO content with a crate at (16, 12, 48, 36) in each of `names`. `keys` replace the annotation's."""

    def create(*names, categories=((1, "crate"), (2, "drum")), size=(64, 48), **keys):
        return {
            "images": [
                {"id": index, "file_name": name, "width": size[0], "height": size[1]}
                for index, name in enumerate(names)
            ],
            "categories": [{"id": category_id, "name": name} for category_id, name in categories],
            "annotations": [
                {"id": index, "image_id": index, "category_id": 1, "bbox": [16, 12, 32, 24]} | keys
                for index in range(len(names))
            ],
        }

    return create
