"""Decides whether empty labels mean background, or images that nobody has annotated yet."""

import os
import re
from collections.abc import Collection
from itertools import groupby

from yolonsa.errors import YolonsaError

_MAX_BACKGROUND_SHARE = {"source": 1 / 2, "target": 1 / 3}
_MIN_UNLABELLED_SHARE = 3 / 4
_MAX_INCIDENTAL_COUNT = 2  # so few empty labels are background whenever as many have boxes
_MIN_BLOCK_LENGTH, _MIN_BLOCK_SHARE = 10, 1 / 5  # consecutive empty labels that suggest interrupted annotation
_BACKGROUND_NAME = re.compile(r"(?<![a-z])(?:backgrounds?|negatives?|empty|bg)(?![a-z])", re.IGNORECASE)


def decide_background(
    role: str, split_title: str, images: list[str], empty_images: Collection[str], setting: bool | None
) -> tuple[bool, str]:
    """Decide what the empty labels of one split mean.

    Args:
        role: "source" or "target".
        split_title: The split's name in messages, such as "Source train".
        images: The sorted images that have a label, empty or not.
        empty_images: Those whose label has no box.
        setting: The data file's `background`, which overrides the evidence.

    Returns:
        Whether they are background, and a note that states the decision.

    Raises:
        YolonsaError: The evidence is ambiguous.
    """
    subject = f"{split_title}: {len(empty_images):,} of {len(images):,} images have empty labels"
    is_background = _infer_background(role, images, empty_images) if setting is None else setting
    if is_background is None:
        raise YolonsaError(
            f"{subject}, such as {min(empty_images)}. They may show no object, or be not annotated yet. Add "
            "background: true or background: false to the data file, or to a data.yaml in the directory."
        )
    decision = f"{subject}, and are {'background' if is_background else 'unlabelled'}"
    if setting is not None:
        return is_background, f"{decision}, as background: says."
    return is_background, f"{decision}. background: {str(not is_background).lower()} in the data file changes that."


def _infer_background(role: str, images: list[str], empty_images: Collection[str]) -> bool | None:
    share = len(empty_images) / len(images)
    if share == 1:  # a source without boxes has its own error
        return role == "source"
    prefix_length = len(os.path.commonpath(images))
    if all(bool(_BACKGROUND_NAME.search(image, prefix_length)) == (image in empty_images) for image in images):
        return True
    if len(empty_images) <= _MAX_INCIDENTAL_COUNT and share <= 1 / 2:
        return True
    if role == "source":
        return True if share <= _MAX_BACKGROUND_SHARE[role] else None
    if share >= _MIN_UNLABELLED_SHARE:
        return False
    block_length = max(len(list(block)) for is_empty, block in groupby(images, empty_images.__contains__) if is_empty)
    has_block = block_length >= _MIN_BLOCK_LENGTH and block_length > _MIN_BLOCK_SHARE * len(images)
    return True if share <= _MAX_BACKGROUND_SHARE[role] and not has_block else None
