"""Validates and decodes images, always as upright 8-bit RGB.

`read_image`, `read_image_size` and `verify_image` also accept the path of a tile, from `create_tile_path`.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock
from typing import IO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from pillow_heif import HeifImageFile

from yolonsa.datasets.io.alpha import attach_alpha, flatten_alpha, is_transparent
from yolonsa.datasets.io.bit_depth import convert_to_uint8, get_intensity_ranges
from yolonsa.datasets.io.tiles import split_tile_path
from yolonsa.errors import YolonsaError

IMAGE_SUFFIXES = (".avif", ".bmp", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp")
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".gif", ".hdr", ".jp2", ".jxl", ".nef", ".orf", ".pgm", ".ppm"),
    *(".psd", ".raf", ".raw", ".rw2", ".tga"),
)
MAX_PIXELS = 120_000_000
# Called directly, since Ultralytics patches `Image.open` to install a package when a file is unreadable.
_OPENERS: dict[bytes, Callable[[IO[bytes]], Image.Image]] = {
    rb"\xff\xd8": JpegImagePlugin.jpeg_factory,
    rb"\x89PNG": PngImagePlugin.PngImageFile,
    rb"BM": BmpImagePlugin.BmpImageFile,
    rb"RIFF": WebPImagePlugin.WebPImageFile,
    rb"II|MM": TiffImagePlugin.TiffImageFile,
    rb"GIF8": GifImagePlugin.GifImageFile,
    rb"....ftyp(....){0,8}avi[fs]": AvifImagePlugin.AvifImageFile,
    rb"....ftyp": HeifImageFile,
}
_MIN_LARGE_JPEG_BYTES = 2**18  # a JPEG of 89 megapixels is larger, even if it is blank
_WARNINGS_LOCK = Lock()  # `catch_warnings` is not thread-safe
_MAGIC_PATTERNS = [(re.compile(pattern, re.DOTALL), opener) for pattern, opener in _OPENERS.items()]

# EXIF orientation: whether to swap the axes, then whether to mirror left-right and top-bottom.
ORIENTATIONS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
_JPEG_REDUCTION_FLAGS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_HEADER_BYTES = 64
_PNG_BIT_DEPTH_OFFSET = 24
_JPEG_FORMATS = ("JPEG", "MPO")


def _select_opener(header: bytes) -> Callable[[IO[bytes]], Image.Image]:
    for pattern, opener in _MAGIC_PATTERNS:
        if pattern.match(header):
            return opener
    raise OSError("cannot identify its format")


@contextmanager
def _open_image(path: str) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down, or split the file."
    try:
        with open(path, "rb", buffering=4096) as file:
            opener = _select_opener(file.read(_HEADER_BYTES))
            file.seek(0)
            image: Image.Image
            if opener is JpegImagePlugin.jpeg_factory and os.fstat(file.fileno()).st_size > _MIN_LARGE_JPEG_BYTES:
                # This opener warns above 89 megapixels, which phone photos exceed. MAX_PIXELS applies instead.
                with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                    image = opener(file)
            else:
                image = opener(file)
            if image.width * image.height > MAX_PIXELS:
                raise YolonsaError(too_large)
            yield image, file
    except Image.DecompressionBombError:
        raise YolonsaError(too_large) from None
    except (OSError, SyntaxError, ValueError, RuntimeError, EOFError) as error:
        raise YolonsaError(f"{path} is not a readable image ({error}). Replace or remove it.") from error


def _get_orientation(image: Image.Image) -> tuple[bool, bool, bool]:
    if image.format in ("TIFF", "HEIF") or "exif" not in image.info:  # their decoders apply the orientation
        return ORIENTATIONS[1]
    return ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1), ORIENTATIONS[1])


def read_image_header(path: str) -> tuple[int, int, tuple[bool, bool, bool]]:
    """Return the upright height and width, and the ORIENTATIONS entry that makes the stored pixels upright."""
    with _open_image(path) as (image, _):
        orientation = _get_orientation(image)
        return (image.width, image.height, orientation) if orientation[0] else (image.height, image.width, orientation)


def read_image_size(path: str) -> tuple[int, int]:
    """Return the upright (height, width) without decoding."""
    file, tile = split_tile_path(path)
    size = read_image_header(file)[:2]
    return tile.clip_size(*size) if tile else size


def verify_image(path: str) -> tuple[int, int]:
    """Return the upright (height, width), or raise if the file is truncated, over MAX_PIXELS or not an image.

    The pixels are decoded only if the file does not end where its format says.
    """
    path, tile = split_tile_path(path)
    with _open_image(path) as (image, file):
        size = (image.width, image.height) if _get_orientation(image)[0] else (image.height, image.width)
        if not _has_valid_end(file, str(image.format)):
            image.draft(None, (1, 1))
            image.load()
        return tile.clip_size(*size) if tile else size


def _has_valid_end(file: IO[bytes], image_format: str) -> bool:
    size = file.seek(0, os.SEEK_END)

    def read_at(offset: int, count: int) -> bytes:
        file.seek(max(0, offset))
        return file.read(count)

    match image_format:
        case "JPEG":
            return read_at(size - 2, 2) == b"\xff\xd9"
        case "PNG":
            return read_at(size - 8, 4) == b"IEND"
        case "BMP":
            return int.from_bytes(read_at(2, 4), "little") == size
        case "WEBP":
            return int.from_bytes(read_at(4, 4), "little") + 8 == size
        case "HEIF" | "AVIF":  # a sequence of boxes that each start with their length, or with 1 and a 64-bit length
            offset = 0
            while offset < size and (length := int.from_bytes(read_at(offset, 4))):
                offset += max(8, int.from_bytes(read_at(offset + 8, 8)) if length == 1 else length)
            return offset == size
    return False


def is_deep_image(path: str) -> bool:
    """Return whether the header of a PNG or TIFF file states more than 8 bits per channel."""
    with _open_image(path) as (image, file):
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        return image.format == "PNG" and file.read(1)[0] > 8


def decode_stored_pixels(path: str, flags: int = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH) -> NDArray:
    """Return (H, W, 3) BGR pixels in their stored orientation, or BGRA if OpenCV's `flags` keep alpha."""
    try:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except OSError, cv2.error:
        pixels = None
    if pixels is None:
        raise YolonsaError(f"{path} is damaged and cannot be decoded. Replace or remove it.")
    return cv2.merge([pixels] * 3) if pixels.ndim == 2 else pixels


def has_alpha_channel(path: str) -> bool:
    """Return whether the header states an alpha channel or a transparent colour. All pixels may still be opaque."""
    with _open_image(path) as (image, _):
        return image.has_transparency_data


def _decode_with_alpha(path: str, image: Image.Image) -> NDArray[np.uint8] | None:
    """Return the result of `attach_alpha` in BGR order, or None for an opaque HEIF or AVIF image."""
    if image.format in ("HEIF", "AVIF"):
        stored = cv2.cvtColor(np.asarray(image.convert("RGBA")), cv2.COLOR_RGBA2BGRA)
        return pixels if is_transparent(pixels := attach_alpha(stored[..., :3], stored[..., 3])) else None
    stored, ranges = decode_stored_pixels(path, cv2.IMREAD_UNCHANGED), get_intensity_ranges(path)
    if not is_transparent(stored):
        return convert_to_uint8(stored, ranges)
    colours = convert_to_uint8(cv2.cvtColor(stored, cv2.COLOR_BGRA2BGR), ranges)
    max_alpha = np.iinfo(stored.dtype).max if stored.dtype.kind in "iu" else 1
    alpha = cv2.convertScaleAbs(cv2.extractChannel(stored, 3), alpha=255 / max_alpha)
    # libtiff premultiplies 8-bit images while decoding.
    return attach_alpha(colours, alpha, is_premultiplied=image.format == "TIFF" and stored.dtype == np.uint8)


def read_image(path: str, long_side: int | None = None, keep_alpha: bool = False) -> NDArray[np.uint8]:
    """Return (H, W, 3) upright RGB pixels, resized to `long_side` if given.

    A transparent background is grey. With `keep_alpha`, an image that has one is (H, W, 4) premultiplied RGBA instead.
    """
    file, tile = split_tile_path(path)
    if tile:
        return extract_tile(read_image(file, keep_alpha=keep_alpha), path, long_side)
    with _open_image(path) as (image, _):
        (width, height), (swap, mirror, flip) = image.size, _get_orientation(image)
        scale = long_side / max(width, height) if long_side else 1.0
        if image.has_transparency_data and (decoded := _decode_with_alpha(path, image)) is not None:
            pixels = decoded
        elif image.format == "HEIF":
            pixels = cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
        elif image.format in _JPEG_FORMATS:  # decodes several times faster at 1/2, 1/4 or 1/8 of its size
            reductions = (flag for factor, flag in _JPEG_REDUCTION_FLAGS.items() if factor * scale <= 1)
            pixels = decode_stored_pixels(path, next(reductions, cv2.IMREAD_COLOR))
        elif image.format == "AVIF":  # states its bit depth, so the decoder's conversion to 8 bits is exact
            pixels = decode_stored_pixels(path, cv2.IMREAD_COLOR)
        else:
            pixels = convert_to_uint8(decode_stored_pixels(path), get_intensity_ranges(path))
    pixels = resize_image(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
    pixels = cv2.transpose(pixels) if swap else pixels
    if mirror or flip:
        pixels = cv2.flip(pixels, -1 if mirror and flip else int(mirror))
    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if is_transparent(pixels) else cv2.COLOR_BGR2RGB)
    return pixels if keep_alpha else flatten_alpha(pixels)


def extract_tile(pixels: NDArray[np.uint8], path: str, side: int | None = None) -> NDArray[np.uint8]:
    """Copy the tile that `path` names out of the (H, W, 3) `pixels` of its file, with its square resized to `side`."""
    file, tile = split_tile_path(path)
    assert tile
    content = pixels[tile.top : tile.top + tile.side, tile.left : tile.left + tile.side]
    if not content.size:
        raise YolonsaError(f"{file} became smaller during the run. Restore it.")
    width, height = (max(1, round(length * (side or tile.side) / tile.side)) for length in content.shape[1::-1])
    return resize_image(content, width, height).copy()


def map_images(measure: Callable[[str], NDArray], images: list[str]) -> NDArray[np.float32]:
    """Apply `measure` to each image in a thread pool, and stack the results."""
    with ThreadPoolExecutor(max(1, cv2.getNumThreads())) as executor:
        return np.array(list(executor.map(measure, images)), np.float32)


def resize_image(pixels: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    """Resize by exact halvings and one bilinear step: close to INTER_AREA, and several times faster."""
    while pixels.shape[0] >= 2 * height and pixels.shape[1] >= 2 * width:
        pixels = cv2.resize(pixels, (pixels.shape[1] // 2, pixels.shape[0] // 2), interpolation=cv2.INTER_LINEAR)
    return pixels if pixels.shape[:2] == (height, width) else cv2.resize(pixels, (width, height))
