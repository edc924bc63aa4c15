"""Selects a val split for a domain that has labels and no val.

A fixed fifth of all images is reserved, whether labelled or not, and the labelled ones among them are the val split.
Labelling more images therefore never moves an image between train and val. The frames of one clip are reserved
together.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import chain

from yolonsa.datasets.analysis.duplicates import group_duplicates, load_signatures
from yolonsa.datasets.splits.ordering import sample_evenly, shuffle_by_hash
from yolonsa.datasets.video.frame_names import parse_clip_id, parse_frame_id

HOLDOUT_FRACTION = 0.2
MAX_HOLDOUT_COUNT = 500
MIN_LABELLED_COUNT = 5
MAX_COMPARED = 4000  # more images are compared within runs of consecutive files, as video frames are
_RUN_LENGTH = 100
_SEED = 0  # not the run's seed: runs are comparable only on the same val images


def select_holdout_images(images: list[str], labelled: Container[str]) -> set[str]:
    """Return the reserved images that are labelled, with all their near-duplicates. No label is read."""
    holdout: set[str] = set()
    if sum(image in labelled for image in images) >= MIN_LABELLED_COUNT:
        val_count = 0
        for group in iterate_reserved_groups(images, labelled):
            if labelled_count := sum(image in labelled for image in group):
                holdout.update(group)
                if (val_count := val_count + labelled_count) >= MAX_HOLDOUT_COUNT:
                    break
    return holdout


def iterate_reserved_groups(images: list[str], relevant: Container[str]) -> Iterator[list[str]]:
    """Yield the reserved groups of near-duplicates. Runs without a `relevant` image are skipped, to save decoding."""
    images_by_clip = defaultdict(list)
    for image in images:
        images_by_clip[parse_clip_id(image)].append(image)
    photos = images_by_clip.pop(None, [])
    clips = sorted(images_by_clip.items())
    clip_frames = [sorted(frames, key=lambda frame: parse_frame_id(frame) or ()) for _, frames in clips]
    if len(photos) <= MAX_COMPARED:
        yield from _reserve_groups(photos, clip_frames, set())
    else:
        yield from _reserve_groups([], clip_frames, set())
        yield from _iterate_reserved_runs(photos, relevant)


def _iterate_reserved_runs(images: list[str], relevant: Container[str]) -> Iterator[list[str]]:
    runs = {images[start]: images[start : start + _RUN_LENGTH] for start in range(0, len(images), _RUN_LENGTH)}
    compared_count, has_group = 0, False
    for run in map(runs.__getitem__, shuffle_by_hash(list(runs), _SEED)):
        if any(image in relevant for image in run):
            # A group that reaches the end of its run may continue in the next one.
            yield from (groups := _reserve_groups(run, [], {run[0], run[-1]}))
            compared_count, has_group = compared_count + len(run), has_group or bool(groups)
            if compared_count >= MAX_COMPARED and not has_group:  # all frames are alike
                return


def _group_images(photos: list[str], clips: list[list[str]]) -> list[list[str]]:
    """Group near-duplicates, and the frames of each of `clips`, which are compared by an even sample."""
    compared, members, linked_rows = list(photos), [[photo] for photo in photos], []
    for frames in clips:
        sample = sample_evenly(frames, max(1, MAX_COMPARED // len(clips)))
        linked_rows.append(list(range(len(compared), len(compared) + len(sample))))
        compared += sample
        members += [frames] + [[]] * (len(sample) - 1)
    groups = group_duplicates(load_signatures(compared), linked_rows)
    return [list(chain.from_iterable(members[row] for row in rows)) for rows in groups]


def _reserve_groups(photos: list[str], clips: list[list[str]], boundaries: set[str]) -> list[list[str]]:
    groups = {group[0]: group for group in _group_images(photos, clips)}
    target_count, reserved_count, reserved = round(HOLDOUT_FRACTION * sum(map(len, groups.values()))), 0, []
    for group in map(groups.__getitem__, shuffle_by_hash(list(groups), _SEED)):
        fits = reserved_count < target_count and reserved_count + len(group) <= 2 * target_count
        if fits and boundaries.isdisjoint(group):
            reserved.append(group)
            reserved_count += len(group)
    return reserved
