"""Gives every file of a dataset exactly one role, and reports those that are not used."""

from collections import defaultdict
from collections.abc import Iterable

from yolonsa.datasets.domain import Domain
from yolonsa.datasets.io.images import IMAGE_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES
from yolonsa.datasets.labels.recognition import ANNOTATION_SUFFIXES
from yolonsa.datasets.layout import is_inside
from yolonsa.datasets.video.decoding import VIDEO_SUFFIXES

_ROLES_BY_SUFFIX = {
    "unused image": IMAGE_SUFFIXES,
    "unsupported image": UNSUPPORTED_IMAGE_SUFFIXES,
    "video": VIDEO_SUFFIXES,
    "metadata": ("classes.txt",),
    "unused label": ANNOTATION_SUFFIXES,
    "other": ("",),
}
_DESCRIPTIONS = {
    "test": "test images or videos are not trained on",
    "unused image": "images are in no split",
    "unsupported image": "images in an unsupported format are not read",
    "video": "videos are not read, since they are in no split of a target",
    "unused label": "label or text files belong to no image of a split",
    "other": "other files are not read",
}


def assign_file_roles(domain: Domain) -> dict[str, str]:
    """Return the role of each file: "train", "val", "test", "label", or a key of `_ROLES_BY_SUFFIX`."""
    roles: dict[str, str] = {}
    for split in domain.list_existing_splits():
        frames = {frame for clip in domain.list_clips(split) for frame in clip.frames}
        roles |= dict.fromkeys((image for image in domain.list_images(split) if image not in frames), split)
        roles |= dict.fromkeys(domain.list_videos(split), split)
        roles |= dict.fromkeys(
            (label.file for labels in domain.match_labels(split).values() for label in labels), "label"
        )
    roles = dict.fromkeys(domain.reader.metadata_files, "metadata") | roles
    for file in domain.list_files():
        if file not in roles:
            roles[file] = next(role for role, suffixes in _ROLES_BY_SUFFIX.items() if file.lower().endswith(suffixes))
    return roles


def describe_unused_files(domains: Iterable[Domain]) -> dict[str, list[str]]:
    """Return notes, by domain role, that count the files which no domain uses. Call it after reading the labels."""
    roles_by_domain = {domain: assign_file_roles(domain) for domain in domains}
    reported: set[str] = set()
    notes: dict[str, list[str]] = defaultdict(list)
    # Where one dataset lies inside the other's directory, the inner one reports its own files.
    for domain, roles in sorted(roles_by_domain.items(), key=lambda item: len(item[1])):
        files_by_role = defaultdict(list)
        for file, role in roles.items():
            if role in _DESCRIPTIONS and file not in reported:
                is_used = any(other.get(file, role) not in _DESCRIPTIONS for other in roles_by_domain.values())
                if role == "test" or not is_used:
                    files_by_role[role].append(file)
                    reported.add(file)
        notes[domain.role] += [
            f"{domain.title.capitalize()}: {len(files):,} {description}, such as {min(files)}."
            for role, description in _DESCRIPTIONS.items()
            if (files := files_by_role[role])
        ] + _describe_skipped_directories(domain)
    return notes


def _describe_skipped_directories(domain: Domain) -> list[str]:
    scope, paths_by_reason = domain.list_directories(), defaultdict(list)
    for path, reason in sorted(domain.reader.inventory.skipped_directories.items()):
        if any(is_inside(path, directory) for directory in scope):
            paths_by_reason[reason].append(path)
    return [
        f"{domain.title.capitalize()}: {len(paths):,} directories are skipped, such as {paths[0]}: {reason}."
        for reason, paths in paths_by_reason.items()
    ]
