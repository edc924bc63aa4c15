"""Resolves the image paths in lists and label files, whatever their letter case and the machine that wrote them."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from yolonsa.datasets.inventory import Inventory, normalise_case, normalise_stem
from yolonsa.datasets.io.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, read_lines
from yolonsa.errors import YolonsaError

# Directories that listed paths may start from, in descending priority. Those in one inner list have equal priority.
SearchPath = Sequence[Sequence[Path]]


def normalise_path(path: str) -> str:
    """Remove quotes and outer whitespace, convert backslashes, and expand `~`."""
    return os.path.expanduser(path.strip().strip('"').replace("\\", "/"))


def list_path_suffixes(path: str) -> list[str]:
    """Return `path`, then `path` without its first component, its first two, and so on."""
    parts = normalise_path(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def resolve_image_list(inventory: Inventory, list_file: Path, search_path: SearchPath) -> list[str]:
    """Return the images that `list_file` names, one per line. A missing image is an error."""
    lines = read_lines(list_file, MAX_INDEX_BYTES)
    images = resolve_listed_paths(inventory, list_file, [line for _, line in lines], search_path)
    for (number, line), image in zip(lines, images, strict=True):
        if image is None:
            raise YolonsaError(f"{list_file}:{number}: cannot find the image {line}. Correct or remove the line.")
    return list(filter(None, images))


def resolve_listed_paths(
    inventory: Inventory, file: Path, paths: list[str], search_path: SearchPath
) -> list[str | None]:
    """Find the images that `file` names.

    The paths of one listed directory all resolve to one existing directory: the first that has most of them, trying
    the longest suffix of the listed directory first.

    Returns:
        The absolute path for each of `paths`, or None if it is missing.

    Raises:
        YolonsaError: Different images match equally well, or two listed directories resolve to the same image.
    """
    index_directory = cache(lambda directory: _index_images(inventory.list_directory_files(directory, IMAGE_SUFFIXES)))
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for position, path in enumerate(paths):
        directory, _, name = normalise_path(path).rpartition("/")
        groups[os.path.normpath(directory)][position] = name

    def resolve_group(listed_directory: str, names: list[str]) -> list[str | None]:
        best: list[str | None] = [None] * len(names)
        for suffix in dict.fromkeys([*list_path_suffixes(listed_directory), "."]):
            for bases in search_path:
                indices = (index_directory(os.path.abspath(base / suffix)) for base in bases)
                results = [[_look_up_image(index, name) for name in names] for index in indices if index]
                results.sort(key=lambda images: images.count(None))
                if results and results[0].count(None) < best.count(None):
                    best = results[0]
                    for other in (images for images in results[1:] if images.count(None) == best.count(None)):
                        _require_equal_images(file, best, other)
                if 2 * best.count(None) < len(names):
                    return best
        return best

    images: list[str | None] = [None] * len(paths)
    first_positions: dict[str, int] = {}
    for listed_directory, group in groups.items():
        for position, image in zip(group, resolve_group(listed_directory, list(group.values())), strict=True):
            images[position] = image
            if image and (first := first_positions.setdefault(image, position)) not in group:
                raise YolonsaError(f"{file}: {paths[first]} and {paths[position]} both resolve to {image}.")
    return images


def resolve_by_name(inventory: Inventory, file: Path, paths: list[str], directory: str) -> list[str | None]:
    """Find each of `paths` by its file name anywhere under `directory`. A name with several images is an error."""
    images_by_name = defaultdict(list)
    for image in inventory.list_images(directory):
        images_by_name[normalise_case(os.path.basename(image))].append(image)
    matches = [images_by_name[normalise_case(normalise_path(path).rpartition("/")[2])] for path in paths]
    for first, *others in filter(None, matches):
        _require_equal_images(file, [first] * len(others), others)
    return [images[0] if images else None for images in matches]


def _index_images(images: list[str]) -> dict[str, str]:
    return (
        {normalise_stem(image): image for image in reversed(images)}
        | {normalise_case(os.path.basename(image)): image for image in images}
        | {os.path.basename(image): image for image in images}
    )


def _look_up_image(index: dict[str, str], name: str) -> str | None:
    if image := index.get(name) or index.get(normalise_case(name)):
        return image
    # Images are often converted to another format after their list was written.
    has_suffix = name.lower().endswith(IMAGE_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES)
    return index.get(normalise_stem(name)) if has_suffix else None


def _require_equal_images(file: Path, images: Sequence[str | None], others: Sequence[str | None]) -> None:
    for image, other in zip(images, others, strict=True):
        if image and other and image != other and not filecmp.cmp(image, other, shallow=False):
            raise YolonsaError(
                f"{file} names an image that may be {image} or {other}. "
                "Write the directory in its paths, or set images: in the data file."
            )
