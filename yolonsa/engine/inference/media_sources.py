"""The input files and the output directory of `predict` and `label`."""

import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from yolonsa.config import OutputConfig
from yolonsa.datasets.inventory import Inventory
from yolonsa.datasets.io.images import read_image, verify_image
from yolonsa.datasets.io.intensity import attach_intensity_ranges
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, read_lines
from yolonsa.datasets.io.tiles import requires_tiling
from yolonsa.engine.inference.memory_images import convert_to_rgb, validate_memory_image
from yolonsa.engine.inference.predictor import (
    LARGE_IMAGE_BUFFER_SIZE,
    Frame,
    InferenceBackend,
    create_frame_with_original,
    map_in_threads,
)
from yolonsa.errors import YolonsaError
from yolonsa.files import create_unique_directory

logger = logging.getLogger(__name__)

MAX_LOGGED_SKIPS = 5


@dataclass
class MediaSource:
    """The files of `source=`.

    Attributes:
        path: The file or directory, or the directory that contains all of several.
        stems: A unique relative output path, without suffix, for each file.
        skipped: An error message for each file that could not be read.
        notes: Lines that count the files and directories which are not used.
        files: The keys of `stems` in the order of `source=`, with its repetitions.
        directories: The directories that were searched.
        memory_images: The arrays and PIL images, by the name that replaces their path in `stems` and `files`.
    """

    path: Path
    stems: dict[str, str]
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)
    memory_images: dict[str, Any] = field(default_factory=dict)

    def create_output_directory(self, config: OutputConfig, default_name: str) -> Path:
        """Create a new directory under `config.project`, which must be outside the source."""
        project, name = Path(config.project).expanduser(), config.name or default_name
        for directory in self.directories:
            if (project / name).parent.resolve().is_relative_to(directory.resolve()):
                raise YolonsaError(
                    f"The output directory {project / name} is inside source={directory}. Set project= outside it."
                )
        return create_unique_directory(project, name)

    def iterate_frames(self, paths: list[str], backend: InferenceBackend, keep_originals: bool) -> Iterator[Frame]:
        """Yield the readable images among `paths`, and record the others in `skipped`."""
        paths, imgsz = attach_intensity_ranges(paths, backend.intensity_ranges), backend.imgsz

        def read_frame(index: int) -> Frame | None:
            if (image := self.memory_images.get(paths[index])) is not None:
                return create_frame_with_original(index, convert_to_rgb(image, backend.intensity_ranges), imgsz)
            try:
                if requires_tiling(verify_image(paths[index]), backend.tile) or keep_originals:
                    return create_frame_with_original(index, read_image(paths[index]), imgsz)
                return Frame(index, read_image(paths[index], imgsz))
            except YolonsaError as error:
                self.skipped.append(str(error))
                return None

        return filter(
            None, map_in_threads(read_frame, range(len(paths)), LARGE_IMAGE_BUFFER_SIZE if backend.tile else 8)
        )

    def log_skipped_files(self) -> None:
        """Log `notes`, the first `MAX_LOGGED_SKIPS` messages of `skipped`, and the count of the rest."""
        for note in self.notes:
            logger.info(note)
        for message in sorted(self.skipped)[:MAX_LOGGED_SKIPS]:
            logger.warning("Skipped: %s", message)
        if len(self.skipped) > MAX_LOGGED_SKIPS:
            logger.warning(f"Skipped: {len(self.skipped) - MAX_LOGGED_SKIPS:,} more unreadable files.")


def open_media_source(source: Any, suffixes: tuple[str, ...], for_dataset: bool = False) -> MediaSource:
    """List the files of `source` and assign their output stems.

    Args:
        source: A file, a directory that is searched recursively, a glob, a text file of those, an array or a PIL
            image, or a sequence of any of them.
        suffixes: The accepted suffixes, in lower case.
        for_dataset: Whether the stems go under a dataset's `images` and `labels`. They then avoid the reserved
            names `classes` and `images`.

    Returns:
        A source with at least one file.
    """
    inventory, memory_images = Inventory(), dict[str, Any]()
    paths, directories, all_files = list[Path](), list[Path](), list[str]()
    for item in _expand_source(source, inventory):
        if not isinstance(item, Path):
            validate_memory_image(item)
            all_files.append(f"image{len(memory_images)}.jpg")  # as Ultralytics names it
            memory_images[all_files[-1]] = item
            continue
        paths.append(item)
        if item.is_dir():
            directories.append(item)
            all_files += inventory.list_files(item)
        else:
            all_files.append(str(item))
    files = [file for file in all_files if file.lower().endswith(suffixes)]
    if not files:
        raise YolonsaError(f"source={source} has no supported file. Supported suffixes: {' '.join(suffixes)}")
    parent_parts = {(path if path.is_dir() else path.parent).parts for path in paths}
    root_parts = os.path.commonprefix(list(parent_parts))  # noqa: RUF071 - it compares whole parts here
    path, stems, used_keys = paths[0] if len(paths) == 1 else Path(*root_parts), {}, set[str]()
    for file in dict.fromkeys(files):
        # Paths on different drives share no part, and the drive is then dropped.
        *parents, name = [file] if file in memory_images else Path(file).parts[max(1, len(root_parts)) :]
        stem, suffix = os.path.splitext(name)
        stem = "/".join([*(part for part in parents if not (for_dataset and part == "images")), stem])
        # A dataset's reader also accepts a_png.txt and a.png.txt as the label of a.png.
        endings = ("", f"_{suffix[1:]}", suffix) if for_dataset else ("",)
        while True:
            keys = {(stem + ending).casefold() for ending in endings}  # many file systems are case-insensitive
            if used_keys.isdisjoint(keys) and not (for_dataset and os.path.basename(stem).casefold() == "classes"):
                break
            stem += f"_{suffix[1:]}"
        used_keys |= keys
        stems[file] = stem
    notes = [f"Not read: {directory}: {reason}." for directory, reason in inventory.skipped_directories.items()]
    if counts := Counter(Path(file).suffix.lower() or "no suffix" for file in all_files if file not in stems):
        summary = ", ".join(f"{suffix} {count:,}" for suffix, count in counts.most_common())
        notes.append(f"Not read: {counts.total():,} files of other types ({summary}).")
    return MediaSource(path, stems, notes=notes, files=files, directories=directories, memory_images=memory_images)


def _expand_source(source: Any, inventory: Inventory) -> Iterator[Any]:
    """Yield an absolute `Path` for each existing file or directory that `source` names, and other objects unchanged."""
    if isinstance(source, list | tuple | Iterator) or (isinstance(source, np.ndarray) and source.ndim == 4):
        for item in source:
            yield from _expand_source(item, inventory)
    elif not isinstance(source, str | os.PathLike | int):
        yield source
    elif (text := os.path.expanduser(str(source))).lower().endswith(".txt") and os.path.isfile(text):
        for line_number, line in read_lines(text, MAX_INDEX_BYTES):
            line = os.path.expanduser(line.strip('"'))  # Windows Explorer copies paths with quotes
            if not (paths := _match_paths(line, inventory, os.path.dirname(text)) or _match_paths(line, inventory)):
                raise YolonsaError(f"{text}:{line_number}: {line} does not exist. Correct or remove the line.")
            yield from paths
    elif paths := _match_paths(text, inventory):
        yield from paths
    elif "," in text:
        yield from _expand_source([item.strip(" '\"") for item in text.strip("[]").split(",")], inventory)
    else:
        raise YolonsaError(f"source={source} does not exist. Expected local files, a directory or a glob.")


def _match_paths(pattern: str, inventory: Inventory, base_directory: str = "") -> list[Path]:
    """Return the path `pattern` if it exists, or else its sorted matches as a glob, relative to `base_directory`."""
    path = Path(os.path.abspath(os.path.join(base_directory, pattern)))
    if pattern and os.path.exists(path):
        return [path]
    names = sorted(glob.glob(pattern, root_dir=base_directory or None, recursive=True))
    matches = [Path(os.path.abspath(os.path.join(base_directory, name))) for name in names]
    if "**" not in pattern or not matches:
        return matches
    # A recursive glob matches the files of each directory itself, and must not match earlier outputs.
    inventory.walk(Path(*takewhile(lambda part: "*" not in part, path.parts)))
    skipped_directories = inventory.skipped_directories
    return [match for match in matches if match.is_file() and not any(map(match.is_relative_to, skipped_directories))]
