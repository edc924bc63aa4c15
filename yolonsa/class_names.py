"""The comparison key that matches class names between datasets and weights."""

import re
from collections.abc import Iterable
from unicodedata import normalize

MERGED_CLASS_NAME = "item"  # Ultralytics' name for the class of single_cls=True, which matches every class of the data


def normalise_name(name: str) -> str:
    """Return `name` in Unicode form NFKC, case-folded and without surrounding whitespace."""
    return normalize("NFKC", name).strip().casefold()


def match_names(names: Iterable[str], other_names: Iterable[str]) -> dict[int, int]:
    """Map the index of each of `names` that is among `other_names` to its index there, by `normalise_name`."""
    indices = {normalise_name(name): index for index, name in enumerate(other_names)}
    return {index: indices[key] for index, name in enumerate(names) if (key := normalise_name(name)) in indices}


def remove_copy_suffix(name: str) -> str:
    """Return `cone` for `cone.001`, which is how Blender names a copy of an object."""
    return re.sub(r"\.\d{3}$", "", name)
