"""The reader interface, and helpers shared by all formats."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from math import cos, isfinite, radians, sin
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from yolonsa.datasets.domain_config import DomainConfig
from yolonsa.datasets.inventory import Inventory
from yolonsa.datasets.io.path_matching import list_path_suffixes, normalise_path, resolve_image_list
from yolonsa.datasets.labels.matching import LabelMatcher
from yolonsa.datasets.layout import IMAGE_DIRECTORY_NAMES
from yolonsa.errors import YolonsaError

# The dataset's class name; left, top, right and bottom; whether it is an ignore region of that class.
BoxRow = tuple[str, float, float, float, float, bool]
Corners = tuple[float, float, float, float]
MALFORMED_DATA_ERRORS = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
MIN_VISIBLE_FRACTION = 0.1  # a less visible object is an ignore region, as in the BOP benchmark
UNSTATED_SIZE = (0.0, 0.0)


class LabelStatus(IntEnum):
    """What a label says about its image. Of several labels of one image, those with the lowest value are used."""

    COMPLETE = 0
    EMPTY = 1  # background, or not annotated yet
    PREDICTED = 2  # unchanged since `label` wrote it


class Label(NamedTuple):
    """A reference to the annotation of one image. `content` is whatever `reader` has already parsed of `file`."""

    reader: Reader
    file: str
    content: Any = None


class Annotation(NamedTuple):
    """The boxes of one image.

    Attributes:
        rows: The boxes, in pixels unless `stated_size` is None.
        stated_size: The image's (height, width) according to the label, or None if `rows` are fractions.
        class_names: The classes that the annotator could choose from, if the format lists them.
    """

    rows: list[BoxRow]
    stated_size: tuple[float, float] | None = UNSTATED_SIZE
    class_names: tuple[str, ...] | None = None


@dataclass
class ReadLog:
    """Collects `counts` of corrections by reason, and errors if `problems` is a list."""

    problems: list[str] | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def report(self, problem: str) -> None:
        """Append `problem`, worded as "file:line: cause", or raise it if errors are not collected."""
        if self.problems is None:
            raise YolonsaError(problem)
        self.problems.append(problem)


@dataclass(eq=False)
class Reader:
    """Reads images without labels; subclasses add a label format. An `entry` is one value of `train` or `val`.

    Attributes:
        config: The domain's keys.
        root: The domain's directory.
        default_names: The data file's classes, for formats whose ids have no names.
        inventory: The listing of the dataset's directories.
        notes: Lines for the user.
        metadata_files: Files in use that are not one image's label, such as lists of images or classes.
        entry_directories: The directories that were searched for images.
        missing_images: Images that a label file names and that were not found, each with that file.
    """

    config: DomainConfig
    root: Path
    default_names: list[str]
    inventory: Inventory
    notes: set[str] = field(default_factory=set)
    metadata_files: set[str] = field(default_factory=set)
    entry_directories: set[str] = field(default_factory=set)
    missing_images: dict[str, str] = field(default_factory=dict)

    IGNORED: ClassVar[tuple[str, ...]] = ()  # classes that mark ignore regions
    SYNONYMS: ClassVar[dict[str, str]] = {}
    LISTS_ALL_CLASSES: ClassVar[bool] = False  # whether a name outside the class lists is a typing error
    CHECKS_UNUSED_ANNOTATIONS: ClassVar[bool] = False  # false where other annotation files are expected

    def list_images(self, entry: str) -> list[str]:
        """Return the images of `entry`, a directory or a list file. The result must not depend on any box."""
        # Exports keep leading components that no longer apply. Roboflow's "../train" means the export's own `train`.
        tails = [tail for tail in list_path_suffixes(entry)[1:] if tail.strip("/").lower() not in ("", "images")]
        is_roboflow = normalise_path(entry).startswith("../") and tails[:1] == [normalise_path(entry)[3:]]
        path = self.resolve_path(*tails[:is_roboflow], entry, *tails)
        if path.is_dir():
            return self.list_directory_images(path)
        split = path.name.split(".")[0]
        return self.read_image_list(path, [split, f"images/{split}"], ["."], ["images"])

    def find_labels(self, entry: str, images: list[str]) -> Iterable[tuple[str, Label]]:
        """Return an (image, label) pair for each label of the `images` of `entry`."""
        return ()

    def get_status(self, label: Label) -> LabelStatus:
        """Classify `label` without validating it. A renderer labels every frame, so the default is COMPLETE."""
        return LabelStatus.COMPLETE

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Parse `label`. An invalid box is reported to `log`; an invalid file raises YolonsaError."""
        raise NotImplementedError

    def validate_split(self, log: ReadLog) -> None:
        """Report errors that show only across all the annotations that were read with `log`."""

    @cached_property
    def matcher(self) -> LabelMatcher:
        """Matches per-image label files in this domain."""
        configured = normalise_path(self.config.images or "").lower().split("/")[0]
        return LabelMatcher(self.inventory, str(self.root), IMAGE_DIRECTORY_NAMES | {configured})

    def match_label_files(self, images: list[str], suffix: str) -> list[tuple[str, Label]]:
        """Return the labels of `images` in files that have their name and end in `suffix`."""
        return [(image, Label(self, file)) for image, file in self.matcher.match(images, suffix)]

    def create_sibling[Sibling: Reader](self, reader_type: type[Sibling]) -> Sibling:
        """Return a reader of another format that shares this one's state."""
        return reader_type(*(getattr(self, attribute.name) for attribute in fields(Reader)))

    def claim_file[File: (str, Path)](self, file: File) -> File:
        """Add `file` to `metadata_files`, and return it."""
        self.metadata_files.add(str(file))
        return file

    def list_directory_images(self, directory: Path) -> list[str]:
        """Return the images under `directory`, which becomes one of `entry_directories`."""
        self.entry_directories.add(str(directory))
        return self.inventory.list_images(directory)

    def read_image_list(self, file: Path, *directories: list[str]) -> list[str]:
        """Return the images in a list `file`, whose paths start from `images:`, the file or one of `directories`."""
        search_path = [[self.root / name for name in names] for names in directories]
        configured = [self.root / normalise_path(self.config.images)] if self.config.images else []
        return resolve_image_list(self.inventory, self.claim_file(file), [configured, [file.parent], *search_path])

    def resolve_path(self, *candidates: str | Path) -> Path:
        """Return the first of `candidates` that exists, starting from `root`."""
        paths = [Path(os.path.abspath(self.root / normalise_path(str(path)))) for path in candidates]
        for path in paths:
            if path.exists():
                return path
        hint = " ".join(self.config.help.split()) or "Correct the path in the data file, or give root=."
        raise YolonsaError(f"Cannot find {' or '.join(map(str, dict.fromkeys(paths)))}. {hint}")


def create_row(name: str, corners: Iterable[Any], is_region: bool = False) -> BoxRow:
    """Return a row, or raise one of MALFORMED_DATA_ERRORS unless `corners` are four finite numbers."""
    left, top, right, bottom = map(float, corners)
    if not isfinite(left + top + right + bottom):
        raise ValueError("a coordinate is not finite")
    return name, left, top, right, bottom, is_region


def format_id(value: Any) -> str:
    """Return the same key for the JSON ids 3, 3.0 and "3"."""
    return str(value).removesuffix(".0")


def convert_xywh_to_xyxy(left: Any, top: Any, width: Any, height: Any) -> Corners:
    """Return (left, top, right, bottom) as floats."""
    return float(left), float(top), float(left) + float(width), float(top) + float(height)


def enclose_rotated_box(corners: Corners, degrees: float, log: ReadLog) -> Corners:
    """Return the axis-aligned box around `corners` rotated about their centre, as CVAT's `rotation` defines it."""
    if not degrees % 180:
        return corners
    log.counts["rotated boxes replaced by their enclosing box"] += 1
    left, top, right, bottom = corners
    cosine, sine = abs(cos(radians(degrees))), abs(sin(radians(degrees)))
    half_width = ((right - left) * cosine + (bottom - top) * sine) / 2
    half_height = ((right - left) * sine + (bottom - top) * cosine) / 2
    x, y = (left + right) / 2, (top + bottom) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def is_mostly_hidden(visible_fraction: float, log: ReadLog) -> bool:
    """Return whether an object should become an ignore region, and count it if so."""
    if is_hidden := visible_fraction < MIN_VISIBLE_FRACTION - 1e-6:
        log.counts["mostly hidden objects made ignore regions"] += 1
    return is_hidden
