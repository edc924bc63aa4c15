"""The conventional directory names of datasets, and what they imply."""

import os
import re
from collections.abc import Iterator

from yolonsa.datasets.domain_config import SplitName

IMAGE_DIRECTORY_NAMES = frozenset({"images", "image", "imgs", "img", "jpegimages", "image_2", "image_3", "rgb", "data"})
LABEL_DIRECTORY_NAMES = frozenset(
    {"labels", "label", "annotations", "annotation", "ann", "label_2", "object_detection", "txt", "xml", "xmls", "json"}
)
_SPLIT_WORDS = r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
_SPLIT_DIRECTORY = re.compile(rf"(?:obj_)?{_SPLIT_WORDS}(?:\d{{4}}|[-_ ]?(?:set|images|data|pbr))?", re.IGNORECASE)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_SPLIT_WORDS}(?![a-z])", re.IGNORECASE)
_SPLITS: tuple[SplitName, ...] = ("train", "val", "test")


def get_directory_split(relative_directory: str) -> SplitName | None:
    """Return the split that the innermost component such as `valid` or `train2017` names, if any."""
    matches = map(_SPLIT_DIRECTORY.fullmatch, reversed(relative_directory.split(os.sep)))
    return _get_matched_split(next(filter(None, matches), None))


def get_file_split(name: str) -> SplitName | None:
    """Return the split in a file name such as `instances_val2017.json`, if any."""
    return _get_matched_split(_SPLIT_IN_NAME.search(name))


def _get_matched_split(match: re.Match[str] | None) -> SplitName | None:
    return next((split for split in _SPLITS if match and match[split]), None)


def is_inside(path: str, directory: str) -> bool:
    """Return whether the absolute `path` is `directory` or lies under it."""
    return path == directory or path.startswith(directory.rstrip(os.sep) + os.sep)


def iterate_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory` and each of its parents."""
    yield directory
    while (parent := os.path.dirname(directory)) != directory:
        yield (directory := parent)


def find_dataset_directory(directory: str, root: str) -> str:
    """Return the directory above the split and kind components of `directory`: `site` for `site/images/val/cam0`.

    The result is not above `root`, unless `directory` is `root` or lies outside it.
    """
    if directory != root and is_inside(directory, root):
        ancestors = [path for path in iterate_ancestors(directory) if path != root and is_inside(path, root)]
        return next((os.path.dirname(path) for path in reversed(ancestors) if _is_structural(path)), directory)
    return next(path for path in iterate_ancestors(directory) if not _is_structural(path))


def remove_kind_components(directory: str) -> tuple[str, ...]:
    """Return the components of `directory` that an image directory and its label directory have in common."""
    kinds = IMAGE_DIRECTORY_NAMES | LABEL_DIRECTORY_NAMES
    return tuple(part for part in directory.split(os.sep) if part.lower() not in kinds)


def _is_structural(directory: str) -> bool:
    name = os.path.basename(directory).lower()
    # `data` is as often the parent of unrelated datasets as an image directory.
    return name != "data" and (name in IMAGE_DIRECTORY_NAMES | LABEL_DIRECTORY_NAMES or bool(get_directory_split(name)))
