"""The source or target of a data file: its splits, their labels and their records."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

from yolonsa.class_names import normalise_name
from yolonsa.datasets.domain_config import DomainConfig, SplitName
from yolonsa.datasets.inventory import Inventory
from yolonsa.datasets.io.bit_depth import IntensityRanges
from yolonsa.datasets.io.images import UNSUPPORTED_IMAGE_SUFFIXES
from yolonsa.datasets.io.intensity import attach_intensity_ranges, measure_intensity_ranges
from yolonsa.datasets.io.path_matching import normalise_path
from yolonsa.datasets.labels.background import decide_background
from yolonsa.datasets.labels.conversion import RecordBuilder
from yolonsa.datasets.labels.corrections import iterate_corrections
from yolonsa.datasets.labels.leftovers import check_unused_annotations
from yolonsa.datasets.labels.matching import Rank
from yolonsa.datasets.layout import find_dataset_directory, get_directory_split, is_inside
from yolonsa.datasets.readers import READERS
from yolonsa.datasets.readers.base import Label, LabelStatus, ReadLog
from yolonsa.datasets.records import Record, Split
from yolonsa.datasets.video.decoding import VIDEO_SUFFIXES, is_video
from yolonsa.datasets.video.frame_cache import Clip, describe_clips, list_new_frames, load_clip
from yolonsa.datasets.video.frame_names import find_frames_of_same_clips, parse_frame_id
from yolonsa.errors import YolonsaError, build_unknown_name_error

LabelsByImage = dict[str, list[Label]]


class Domain:
    """One dataset. Nothing is listed or read until a method needs it.

    Args:
        role: "source" or "target".
        config: The domain's keys. Without `train` and `val`, the splits follow the directory names.
        base_directory: The directory that `config.path` starts from.
        declared_names: The data file's classes.
        names: The classes that records index: `declared_names`, or a model's.
        owns_root: Whether all of the domain's directory is this dataset, even where no split names it.
        inventory: The listing to use, if it must exclude some directories.
        title: The domain's name in messages, such as "source 2"; by default its role.
    """

    def __init__(
        self,
        role: str,
        config: DomainConfig,
        base_directory: Path,
        declared_names: list[str],
        names: list[str],
        owns_root: bool = False,
        inventory: Inventory | None = None,
        title: str | None = None,
    ) -> None:
        self.title = title or role
        self.label_format = normalise_name(config.format)
        if self.label_format not in READERS:
            raise build_unknown_name_error("format", config.format, READERS)
        for key, owner in (("only", "bdd100k"), ("variant", "cityscapes")):
            if getattr(config, key) and self.label_format != owner:
                raise YolonsaError(f"The {self.title}'s {key}: is for format {owner} alone. List the images in a file.")
        for name in (config.classes or {}).values():
            if normalise_name(name) not in map(normalise_name, declared_names):
                raise build_unknown_name_error(f"class in the {self.title}'s classes:", name, declared_names)
        self.role, self.config, self.names = role, config, names
        self.reader = READERS[self.label_format](config, base_directory, declared_names, inventory or Inventory())
        self.reader.root = self.reader.resolve_path(config.path)
        self.infers_splits = config.train is None and config.val is None
        self._owns_root = owns_root or self.infers_splits or config.path != "."
        self._list_entry_images = cache(self._list_entry_images)  # type: ignore[method-assign]
        self._match_entry_labels = cache(self._match_entry_labels)  # type: ignore[method-assign]
        self._list_photos = cache(self._list_photos)  # type: ignore[method-assign]
        self.list_clips = cache(self.list_clips)  # type: ignore[method-assign]
        self._list_paths = cache(self._list_paths)  # type: ignore[method-assign]
        self.match_labels = cache(self.match_labels)  # type: ignore[method-assign]
        self._classify_labels = cache(self._classify_labels)  # type: ignore[method-assign]

    @cached_property
    def intensity_ranges(self) -> IntensityRanges:
        """The scale of the domain's 16-bit images; empty if it has none."""
        ranges = measure_intensity_ranges(self._list_paths("train") or self._list_paths("val"))
        for kind, (low, high) in ranges.items():
            self.reader.notes.add(f"The {self.title}'s 16-bit {kind} images are scaled from {low:g} to {high:g}.")
        return ranges

    @property
    def needs_holdout(self) -> bool:
        """Whether the val split must be taken out of the training images."""
        train, val = (self._list_photos(split) + self.list_videos(split) for split in ("train", "val"))
        return bool(train) and (val == train or (not val and self.config.val is None))

    def list_images(self, split: SplitName) -> list[str]:
        """Return the sorted image paths of `split`, followed by the sampled frames of its videos."""
        paths = self._list_paths(split)
        return attach_intensity_ranges(paths, self.intensity_ranges) if self.intensity_ranges else list(paths)

    def list_videos(self, split: SplitName) -> list[str]:
        """Return the sorted video paths of `split`. Only a target has videos, since they have no labels."""
        return self._filter_by_split(split, map(self._list_entry_videos, self._get_entries(split)))

    def list_clips(self, split: SplitName) -> list[Clip]:
        """Return the sampled frames of each video of `split`."""
        clips = list(map(load_clip, self.list_videos(split)))
        problems = [clip.problem for clip in clips if clip.problem]
        if any(clip.frames for clip in clips):
            self.reader.notes.add(f"{self.title.capitalize()} {split}: {describe_clips(clips)}.")
        elif clips and split == "train" and not self._list_photos(split):
            raise YolonsaError(f"The {self.title} has no usable training image: {problems[0]}")
        self.reader.notes.update(problems)
        return clips

    def list_directory_videos(self) -> list[str]:
        """Return the train and val videos that were found by searching a directory, not named as an entry."""
        named = {str(self._get_entry_path(entry)) for split in ("train", "val") for entry in self._get_entries(split)}
        return [video for video in self.list_videos("train") + self.list_videos("val") if video not in named]

    def list_existing_splits(self) -> list[SplitName]:
        """Return the split names, without a `test` whose directory is missing, as it is in many exports."""
        with suppress(YolonsaError):
            if self._list_paths("test"):
                return ["train", "val", "test"]
        return ["train", "val"]

    def list_directories(self) -> list[str]:
        """Return the outermost directories of the dataset, all of whose files are accounted for."""
        root = str(self.reader.root)
        paths = {*self.reader.entry_directories, *self._list_image_directories()}
        directories = {root} if self._owns_root else set()
        directories |= {
            find_dataset_directory(path, root) for path in paths if not (directories and is_inside(path, root))
        }
        return sorted(path for path in directories if not any(is_inside(path, other) for other in directories - {path}))

    def list_files(self) -> list[str]:
        """Return the files under `list_directories`, and in label directories that mirror them from outside."""
        inventory, scope = self.reader.inventory, self.list_directories()
        mirrors = {
            candidate.path
            for directory in self._list_image_directories()
            for candidate in self.reader.matcher.list_label_directories(directory)
            if candidate.rank < Rank.SHARED and not any(is_inside(candidate.path, other) for other in scope)
        }
        files = [file for directory in scope for file in inventory.list_files(directory)]
        return files + [file for directory in sorted(mirrors) for file in inventory.list_directory(directory).files]

    def match_labels(self, split: SplitName) -> LabelsByImage:
        """Return every label of each image of `split`, whatever its content."""
        images = set(self._list_paths(split))
        labels: LabelsByImage = {}
        for pairs in (*map(self._match_entry_labels, self._get_entries(split)), self._corrections):
            for image, label in pairs:
                if image in images:
                    labels.setdefault(image, []).append(label)
        return labels

    def find_labels(self, split: SplitName) -> LabelsByImage:
        """Return the labels of the images of `split` that have ground truth."""
        return self._classify_labels(split)[0]

    def read_split(self, split: SplitName, labels: bool = True, problems: list[str] | None = None) -> Split:
        """Return a record for every image of `split`.

        Args:
            split: The split to read.
            labels: If false, all records are unlabelled and no label is read.
            problems: If given, errors in label files are appended to it instead of being raised.
        """
        images = self.list_images(split)
        result = (
            self.read_records(split, images, problems) if labels else Split(list(map(Record.create_unlabelled, images)))
        )
        if (published := self.config.counts.get(split, len(images))) != len(images):
            result.notes[f"images found, where the published dataset has {published:,}"] = len(images)
        return result

    def read_records(self, split: SplitName, images: list[str], problems: list[str] | None = None) -> Split:
        """Return the records of some `images` of `split`, as `read_split` does. No other label is parsed."""
        if not images:
            return Split()
        labels, predictions = self._classify_labels(split)
        if self.role == "source" and split == "train" and predictions:
            labels = labels | predictions
        log = ReadLog(problems)
        builder = RecordBuilder(self.title, split, self.reader, self.names, log)
        for image in images:
            for label in labels.get(image, ()):
                builder.add_label(image, label)
        records = builder.build_records(2 * len(images) > len(self._list_paths(split)))
        if labels and (unlabelled_count := sum(image not in labels for image in images)):
            log.counts["images have no labels"] = unlabelled_count
        return Split([records.get(image) or Record.create_unlabelled(image) for image in images], log.counts)

    @cached_property
    def _corrections(self) -> list[tuple[str, Label]]:
        if not self._unresolved_corrections:
            return []
        images = self._list_paths("train")
        frames = {frame_id: image for image in images if (frame_id := parse_frame_id(image))}
        pairs = [
            (frames.get(frame_id, image) if (frame_id := parse_frame_id(image)) else image, label)
            for image, label in self._unresolved_corrections
        ]
        if missing := {image for image, _ in pairs}.difference(images):
            self.reader.notes.add(f"{len(missing):,} images of corrections: are not in train, such as {min(missing)}.")
        return pairs

    @cached_property
    def _unresolved_corrections(self) -> list[tuple[str, Label]]:
        return list(iterate_corrections(self.reader))

    def _list_unsampled_corrections(self, frames: list[str]) -> list[str]:
        """Return the copies of corrected frames that another release or decoder sampled from the clips of `frames`."""
        frame_ids = set(map(parse_frame_id, frames))
        copies = {
            parse_frame_id(image): image
            for image, label in self._unresolved_corrections
            if parse_frame_id(image) not in frame_ids and label.reader.get_status(label) != LabelStatus.PREDICTED
        }
        return sorted(find_frames_of_same_clips(copies.values(), frames))

    def _get_entries(self, split: SplitName) -> list[str]:
        return getattr(self.config, split) or (["."] if self.infers_splits else [])

    def _list_image_directories(self) -> set[str]:
        return {image.rpartition(os.sep)[0] for split in ("train", "val") for image in self._list_photos(split)}

    def _list_paths(self, split: SplitName) -> list[str]:
        photos = self._list_photos(split)
        if not (frames := list_new_frames(self.list_clips(split), photos)):
            return photos
        return photos + frames + (self._list_unsampled_corrections(photos + frames) if split == "train" else [])

    def _list_photos(self, split: SplitName) -> list[str]:
        return self._filter_by_split(split, map(self._list_entry_images, self._get_entries(split)))

    def _filter_by_split(self, split: SplitName, paths_by_entry: Iterable[list[str]]) -> list[str]:
        images: Iterable[str] = set(chain.from_iterable(paths_by_entry))
        if self.infers_splits and not getattr(self.config, split):
            prefix_length = len(str(self.reader.root))
            get_split = cache(lambda directory: get_directory_split(directory[prefix_length:]) or "train")
            images = [image for image in images if get_split(image.rpartition(os.sep)[0]) == split]
        return sorted(images)

    def _get_entry_path(self, entry: str) -> Path:
        return Path(os.path.abspath(self.reader.root / normalise_path(entry)))

    def _list_entry_videos(self, entry: str) -> list[str]:
        if self.role != "target":
            return []
        if (path := self._get_entry_path(entry)).is_dir():
            return self.reader.inventory.list_files(path, VIDEO_SUFFIXES)
        return [str(self.reader.resolve_path(entry))] if is_video(path.name) else []

    def _list_entry_images(self, entry: str) -> list[str]:
        if is_video((path := self._get_entry_path(entry)).name) and not path.is_dir():
            if self.role != "target":
                raise YolonsaError(f"The {self.title}'s '{entry}' is a video, which has no labels. Give it as target=.")
            return []
        if (images := self.reader.list_images(entry)) or self._list_entry_videos(entry):
            return images
        hint = " ".join(self.config.help.split()) or "Check its path and format."
        for directory in self.reader.entry_directories:
            if unsupported := self.reader.inventory.list_files(directory, UNSUPPORTED_IMAGE_SUFFIXES):
                hint = f"The format of {unsupported[0]} is not supported. Convert the images to PNG or JPEG."
        raise YolonsaError(f"The {self.title}'s '{entry}' in {self.reader.root} has no images. {hint}")

    def _match_entry_labels(self, entry: str) -> list[tuple[str, Label]]:
        images = self._list_entry_images(entry)
        return list(self.reader.find_labels(entry, images)) if images else []

    def _classify_labels(self, split: SplitName) -> tuple[LabelsByImage, LabelsByImage]:
        """Return the ground truth of `split`, and its unedited predictions."""
        matches = self.match_labels(split)
        self._check_coverage(split, matches)
        by_status: dict[LabelStatus, LabelsByImage] = defaultdict(dict)
        for image, labels in matches.items():
            statuses = [label.reader.get_status(label) for label in labels]
            if len(labels) > 1:
                labels = [label for label, status in zip(labels, statuses, strict=True) if status == min(statuses)]
            by_status[min(statuses)][image] = labels
        truth, empty, predictions = (by_status[status] for status in LabelStatus)
        if empty:
            is_background, note = decide_background(
                self.role, f"{self.title.capitalize()} {split}", sorted([*truth, *empty]), empty, self.config.background
            )
            self.reader.notes.add(note)
            truth |= empty if is_background else {}
        if predictions:
            self.reader.notes.add(
                f"{self.title.capitalize()} {split}: {len(predictions):,} labels are unchanged since `label` wrote "
                "them, so they are not ground truth and are never scored."
            )
        return truth, predictions

    def _check_coverage(self, split: SplitName, matches: LabelsByImage) -> None:
        """Raise if images lack labels that exist, or if most of a source lacks labels."""
        images = self._list_photos(split)
        unlabelled = [image for image in images if image not in matches]
        if unlabelled and self.reader.CHECKS_UNUSED_ANNOTATIONS:
            used_files = {
                label.file for entry in self._get_entries(split) for _, label in self._match_entry_labels(entry)
            }
            used_files |= self.reader.metadata_files
            missing_images = self.reader.missing_images
            check_unused_annotations(
                self.list_files(), used_files, images, unlabelled, missing_images, self.label_format
            )
        if self.role == "source" and split == "train" and 10 * len(matches) < len(images):
            raise YolonsaError(
                f"Only {len(matches):,} of the {self.title}'s {len(images):,} training images have {self.label_format} "
                f"labels; {unlabelled[0]} has none. Check the format and the label directory. An empty file marks "
                "background."
            )
