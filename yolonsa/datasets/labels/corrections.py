"""Attaches the labels in an output directory of `label pick=N` to the original images."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from yolonsa.datasets.domain_config import DomainConfig
from yolonsa.datasets.io.text import MAX_INDEX_BYTES, read_json
from yolonsa.datasets.readers.auto import AutoReader
from yolonsa.datasets.readers.base import Label, Reader
from yolonsa.datasets.video.frame_names import parse_frame_id
from yolonsa.files import write_text

ORIGINALS_FILE = "originals.json"


def write_originals(output_directory: Path, originals: dict[str, str], root: Path) -> None:
    """Record the original of each copied image.

    Args:
        output_directory: The output directory of `label`.
        originals: The absolute path of each original, by its copy's path relative to `output_directory`.
        root: The dataset's directory. Stored paths are relative to it, so that the dataset can move.
    """
    frames = [copy for copy in originals if parse_frame_id(copy)]  # identified by name, wherever the cache is
    paths = {
        copy: Path(os.path.relpath(original, root)).as_posix()
        for copy, original in originals.items()
        if not parse_frame_id(copy)
    }
    content = {"format": 1, "originals": paths} | ({"frames": frames} if frames else {})
    write_text(output_directory / ORIGINALS_FILE, json.dumps(content, indent=0))


def iterate_corrections(reader: Reader) -> Iterator[tuple[str, Label]]:
    """Yield (original image, label) for each label in the directories of `corrections`, in any recognised format.

    For a video frame the image is the copy, whose name identifies the original.
    """
    for entry in reader.config.corrections:
        directory = reader.resolve_path(entry)
        content = read_json(str(reader.resolve_path(directory / ORIGINALS_FILE)), MAX_INDEX_BYTES)
        paths = content["originals"] | {copy: directory / copy for copy in content.get("frames", ())}
        originals = {str(directory / copy): os.path.abspath(reader.root / path) for copy, path in paths.items()}
        copy_reader = AutoReader(DomainConfig(format="auto"), directory, reader.default_names, reader.inventory)
        for copy, label in copy_reader.find_labels("images", sorted(originals)):
            if copy in originals:
                yield originals[copy], label
