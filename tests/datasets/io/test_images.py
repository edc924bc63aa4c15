import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageOps

from yolonsa import YolonsaError
from yolonsa.datasets.inventory import Inventory
from yolonsa.datasets.io import images
from yolonsa.datasets.io.images import read_image, read_image_size, verify_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, write_image, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[274] = orientation
    Image.open(write_image(tmp_path / "plain.png")).save(path, exif=exif, quality=100)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert read_image_size(str(path)) == expected.shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    assert np.abs(read_image(str(path)).astype(int) - expected).mean() < 2


@pytest.mark.parametrize(
    ("stored", "rgb"),
    [
        (np.uint8([100]), [100, 100, 100]),
        (np.uint8([10, 20, 30, 0]), [30, 20, 10]),
        (np.uint16([40 * 257]), [40, 40, 40]),
        (np.uint16([0, 128 * 257, 65535]), [255, 128, 0]),
        (np.uint16([0, 2056, 4095]), [255, 128, 0]),
        (np.uint16([1023]), [255, 255, 255]),
    ],
)
def test_grey_alpha_and_16_bit_images_keep_brightness(tmp_path, stored, rgb):
    cv2.imwrite(str(tmp_path / "a.png"), np.tile(stored, (6, 8, 1)))
    assert read_image(str(tmp_path / "a.png"))[3, 3].tolist() == rgb


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("a.png", "P"), ("a.avif", "RGB"), ("a.mpo", "RGB")])
def test_uncommon_encodings_keep_colour(tmp_path, name, mode):
    Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode).save(tmp_path / name)
    assert read_image(str(tmp_path / name))[8, 8].tolist() == pytest.approx([204, 102, 51], abs=4)


@pytest.mark.parametrize(("long_side", "shape"), [(50, (30, 50)), (120, (72, 120)), (1000, (600, 1000))])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_resize_matches_pillow(tmp_path, write_image, suffix, long_side, shape):
    path = write_image(tmp_path / f"é a.{suffix}", size=(500, 300))
    expected = np.asarray(Image.open(path).resize(shape[::-1], Image.Resampling.BILINEAR))
    assert np.abs(read_image(str(path), long_side).astype(int) - expected).mean() < 6


def test_listing_skips_system_files_and_symlink_loops(tmp_path, write_file):
    for name in ["b/2.JPG", "1.png", "1.npy", "._1.png", "Thumbs.db", "__MACOSX/1.png", ".thumbnails/1.png"]:
        write_file(tmp_path / name, "")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert Inventory().list_images(tmp_path) == [str(tmp_path / "1.png"), str(tmp_path / "b/2.JPG")]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_truncated_image_raises_and_trailing_bytes_pass(tmp_path, write_image, write_file, suffix):
    path = write_image(tmp_path / f"a.{suffix}")
    content = path.read_bytes()
    verify_image(str(write_file(path, content + b"camera notes")))
    with pytest.raises(YolonsaError, match=rf"a\.{suffix} is not a readable image"):
        verify_image(str(write_file(path, content[: len(content) * 3 // 4])))


def test_empty_file_raises_with_ultralytics_imported(tmp_path, write_file):
    pytest.importorskip("ultralytics")
    with pytest.raises(YolonsaError, match=r"a\.jpg is not a readable image \(cannot identify"):
        read_image(str(write_file(tmp_path / "a.jpg", "")))


def test_oversized_image_is_rejected_from_header(tmp_path, write_image, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(YolonsaError, match="over the limit"):
        read_image(str(write_image(tmp_path / "a.png")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_image_above_pillow_limit_opens_without_changing_the_limit(tmp_path, write_image, monkeypatch, suffix):
    assert Image.MAX_IMAGE_PIXELS != images.MAX_PIXELS
    path = write_image(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(images, "_MIN_LARGE_JPEG_BYTES", 0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 64 * 48 - 1)
    assert read_image(str(path)).shape == (48, 64, 3)


@pytest.mark.parametrize("orientation", [1, 6])
def test_heic_is_read_upright_and_truncation_is_detected(tmp_path, write_image, write_file, orientation):
    image, path = Image.open(write_image(tmp_path / "a.png")), tmp_path / "photos.HEIC"
    exif = Image.Exif()
    exif[274] = orientation
    pillow_heif.from_pillow(image).save(path, quality=95, exif=exif.tobytes())
    expected = np.rot90(np.asarray(image), -(orientation == 6))
    assert str(path) in Inventory().list_images(tmp_path)
    assert verify_image(str(path)) == expected.shape[:2]
    assert np.abs(read_image(str(path)).astype(int) - expected).mean() < 8
    with pytest.raises(YolonsaError, match="is not a readable image"):
        verify_image(str(write_file(path, path.read_bytes()[:-100])))
