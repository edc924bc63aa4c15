"""The grid of overlapping tiles over a large image, and the paths that name one tile of an image file."""

import re
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolonsa.datasets.io.bit_depth import DeepImagePath, get_intensity_ranges

TILE_OVERLAP = 0.2  # of a tile's side
MAX_UNTILED_RATIO = 1.25  # an image whose long side is at most this many tiles is not tiled
_TILE_PATH = re.compile(r"(.*)#tile=(\d+),(\d+),(\d+)", re.DOTALL)  # no image file's name ends like this


class Tile(NamedTuple):
    """A square in pixels of the upright image. The part of it that lies in the image is the tile's content."""

    left: int
    top: int
    side: int

    def clip_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the height and width of the tile's content in an image of `height` and `width`."""
        return min(self.side, height - self.top), min(self.side, width - self.left)


def requires_tiling(image_size: tuple[int, ...], tile: int | None) -> bool:
    """Return whether an image of `image_size`, as (height, width), is divided into tiles of `tile` pixels."""
    return tile is not None and max(image_size) > MAX_UNTILED_RATIO * tile


def compute_tile_grid(image_size: tuple[int, ...], tile_size: tuple[int, ...]) -> NDArray[np.int64]:
    """Cover an image with tiles that overlap by `TILE_OVERLAP`. The last row and column end at the image's edge.

    Args:
        image_size: The image's height and width.
        tile_size: A tile's height and width.

    Returns:
        (T, 4) left, top, right and bottom in pixels, row by row, within the image.
    """
    rows, columns = (
        [(start, min(length, start + side)) for start in (*range(0, length - side, step), max(0, length - side))]
        for length, side in zip(image_size, tile_size, strict=True)
        for step in [side - int(TILE_OVERLAP * side)]
    )
    return np.array([(left, top, right, bottom) for (top, bottom), (left, right) in product(rows, columns)])


def create_tile_path(path: str, tile: Tile) -> str:
    """Return a path that the functions of `images` read as `tile` of the image at `path`."""
    return _copy_intensity_ranges(path, f"{path}#tile={tile.left},{tile.top},{tile.side}")


def split_tile_path(path: str) -> tuple[str, Tile | None]:
    """Invert `create_tile_path`. The path of a file is returned unchanged, with no tile."""
    if "#tile=" not in path or not (match := _TILE_PATH.fullmatch(path)):
        return path, None
    return _copy_intensity_ranges(path, match[1]), Tile(*map(int, match.groups()[1:]))


def get_file_path(path: str) -> str:
    """Return the file that `path`, which may name a tile, is read from."""
    return split_tile_path(path)[0]


def _copy_intensity_ranges(source_path: str, path: str) -> str:
    ranges = get_intensity_ranges(source_path)
    return DeepImagePath.create(path, ranges) if ranges else path
