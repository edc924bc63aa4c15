"""Selects the images that a run trains on and is scored on."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from yolonsa import files
from yolonsa.datasets.accounting import describe_unused_files
from yolonsa.datasets.analysis.transparency import describe_transparency, measure_transparent_fraction
from yolonsa.datasets.data_file import DomainPair
from yolonsa.datasets.domain import Domain
from yolonsa.datasets.domain_config import SplitName
from yolonsa.datasets.io.bit_depth import IntensityRanges
from yolonsa.datasets.records import Record, Split
from yolonsa.datasets.splits.holdout import iterate_reserved_groups, select_holdout_images
from yolonsa.datasets.splits.image_validation import ImageValidator
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.datasets.splits.sampling import iterate_matched, iterate_random, iterate_stratified
from yolonsa.datasets.splits.sources import (
    check_sources_disjoint,
    combine_sources,
    compute_source_shares,
    describe_source_shares,
    sample_sources,
)
from yolonsa.datasets.video.frame_names import find_frames_of_same_clips, parse_clip_id
from yolonsa.errors import YolonsaError

ImageLists = dict[str, set[str]]  # by stream name, or "source-val" and "target-val"


@dataclass
class DatasetSplits:
    """The records of a run.

    Attributes:
        streams: Training records by stream name.
        val: Scored records by domain role.
        notes: Lines for the user.
        intensity_ranges: The scale of the target's 16-bit images, or else of the source's.
        videos: The videos in the target's directories, whose frames lie in the cache directory.
        has_transparent_renders: Whether a sample of the source stream has an image with a transparent background.
        unscored_images: The target's photos outside the stream "labelled", if the target has no scored record.
    """

    streams: dict[str, list[Record]] = field(default_factory=dict)
    val: dict[str, list[Record]] = field(default_factory=lambda: {"source": [], "target": []})
    notes: list[str] = field(default_factory=list)
    intensity_ranges: IntensityRanges = field(default_factory=dict)
    videos: list[str] = field(default_factory=list)
    has_transparent_renders: bool = False
    unscored_images: list[str] = field(default_factory=list)

    def save(self, run_directory: Path) -> None:
        """Write each image list, one path per line, under `run_directory`/images."""
        for name, records in (self.streams | {f"{role}-val": val for role, val in self.val.items()}).items():
            with files.write_atomically(run_directory / "images" / f"{name}.txt") as temporary_path:
                temporary_path.write_bytes(os.fsencode("".join(f"{record.image}\n" for record in records)))


def load_image_lists(run_directory: Path) -> ImageLists:
    """Return the lists that `DatasetSplits.save` wrote."""
    paths = (run_directory / "images").glob("*.txt")
    return {path.stem: set(os.fsdecode(path.read_bytes()).splitlines()) for path in paths}


def select_splits(
    data: DomainPair,
    streams: set[str],
    *,
    seed: int = 0,
    samples: int | None = None,
    sampling: str = "stratified",
    shots: int | None = None,
    legacy_lists: ImageLists | None = None,
) -> DatasetSplits:
    """Select the records of a run. The val splits depend on the data alone, and no stream contains their images.

    Args:
        data: The domains.
        streams: The streams to fill, among "source", "labelled" and "unlabelled".
        seed: Seeds the order of `samples` and `shots`.
        samples: The maximum number of source images, of all sources together.
        sampling: The order in which `samples` are taken.
        shots: The maximum number of labelled target images.
        legacy_lists: The lists of a resumed run of release 0.3.0, which selected its images by other rules.
    """
    selector = _Selector(DatasetSplits({name: [] for name in sorted(streams)}), legacy_lists or {})
    splits = selector.splits
    check_sources_disjoint(data.sources)
    train = {domain: selector.split_off_val(domain) for domain in data.domains}
    photos = [record.image for record in splits.val["target" if data.target else "source"]]
    if data.sources and "source" in streams:
        record_lists = [
            selector.read_labelled(source, "train", selector.filter_train_images(source, train[source], photos))
            for source in data.sources
        ]
        for message in describe_missing_train_objects(data.sources, record_lists):
            raise YolonsaError(message)
        shares = compute_source_shares(data.sources, list(map(len, record_lists)))
        if samples and samples < sum(map(len, record_lists)):
            target_images = train[data.target] if data.target else []
            orders = [_iterate_sampled(records, target_images, sampling, seed) for records in record_lists]
            record_lists = sample_sources(orders, shares, samples)
        for source, records in zip(data.sources, record_lists, strict=True):
            if fraction := measure_transparent_fraction(records):
                splits.has_transparent_renders = True
                splits.notes.append(describe_transparency(source.title, fraction))
        splits.streams["source"] = combine_sources(data.sources, record_lists, shares)
        splits.notes += describe_source_shares(data.sources, list(map(len, record_lists)), shares)
        if samples and samples > len(splits.streams["source"]):
            splits.notes.append(f"samples={samples}, but the source has {len(splits.streams['source']):,} images.")
    if data.target and streams & {"labelled", "unlabelled"}:
        images, selected = selector.filter_train_images(data.target, train[data.target], photos), set()
        if "labelled" in streams and shots != 0:
            labels = data.target.find_labels("train")
            selected = set([image for image in shuffle_by_hash(images, seed) if image in labels][:shots])
            splits.streams["labelled"] = selector.read_labelled(data.target, "train", sorted(selected))
            if len(selected) >= len(labels) / 2:
                _require_objects(data.target, "train", splits.streams["labelled"])
            if shots and shots > len(selected):
                splits.notes.append(f"shots={shots}, but the target has {len(selected):,} labelled training images.")
        if "unlabelled" in streams:
            splits.streams["unlabelled"] = [
                Record.create_unlabelled(image) for image in images if image not in selected
            ]
    if streams:
        splits.notes += chain.from_iterable(describe_unused_files(data.domains).values())
    selector.finish(data)
    if data.target and not splits.val["target"]:
        splits.notes.append("The target has no labelled val images, so it cannot be scored.")
        labelled_images = {record.image for record in splits.streams.get("labelled", [])}
        candidates = dict.fromkeys([*train[data.target], *data.target.list_images("val")])
        splits.unscored_images = [image for image in candidates if image not in labelled_images]
    return splits


def select_scored_records(data: DomainPair, split: SplitName | None) -> DatasetSplits:
    """Select the records that `val` scores, as the `val` of the result.

    Args:
        data: The domains.
        split: The split to score. None means val, but all of a directory that has no val subdirectory.
    """
    selector = _Selector(DatasetSplits(), {})
    check_sources_disjoint(data.sources)
    for domain in data.domains:
        is_whole = split is None and domain.infers_splits and domain.role == "target" and not domain.list_images("val")
        if split in (None, "val") and not is_whole:
            selector.split_off_val(domain)
            continue
        names: list[SplitName] = [split] if split else ["train", "test"]
        records = []
        for name in (name for name in names if name in domain.list_existing_splits()):
            labels = domain.find_labels(name)
            images = selector.validator.register_val_images(filter(labels.__contains__, domain.list_images(name)))
            records += selector.read_labelled(domain, name, images)
        if not (domain.config.background and len(data.sources) > 1):
            _require_objects(domain, split or "val", records)
        selector.splits.val[domain.role] += records
    if split == "test" and not any("test" in domain.list_existing_splits() for domain in data.domains):
        for domain in data.domains:
            domain.list_images("test")  # raises if `test` names a missing path
        raise YolonsaError("split=test needs test: in the data file, or a test subdirectory in the target.")
    selector.finish(data)
    return selector.splits


def read_all_records(domains: list[Domain], problems: list[str]) -> tuple[Split, Split, list[str]]:
    """Read every train and val record of `domains`, which have one role, without holding out or validating images.

    Args:
        domains: The sources, or the target.
        problems: Output list; each invalid label is appended as "file:line: cause".

    Returns:
        The concatenated train splits, the concatenated val splits, and lines for the user.
    """
    check_sources_disjoint(domains)
    all_train, all_val, notes, record_lists = Split(), Split(), [], []
    for domain in domains:
        train = domain.read_split("train", problems=problems)
        val = Split() if domain.needs_holdout else domain.read_split("val", problems=problems)
        problems += filter(None, [describe_missing_objects(domain, "val", val.labelled)])
        notes += train.format_notes(domain.title, "train") + val.format_notes(domain.title, "val")
        notes += sorted(domain.reader.notes)
        record_lists.append(train.labelled)
        all_train.records += train.records
        all_val.records += val.records
    problems += describe_missing_train_objects(domains, record_lists)
    image_counts = list(map(len, record_lists))
    notes += describe_source_shares(domains, image_counts, compute_source_shares(domains, image_counts))
    return all_train, all_val, notes


def list_unpickable_images(domain: Domain) -> set[str]:
    """Return the images that are labelled already, or whose labels would change the val or test split."""
    train, labelled = domain.list_images("train"), domain.find_labels("train")
    images = set(labelled)
    if "test" in domain.list_existing_splits():
        images.update(domain.list_images("test"))
    if not domain.needs_holdout:
        images.update(domain.list_images("val"))
    elif select_holdout_images(train, labelled):
        images.update(chain.from_iterable(iterate_reserved_groups(train, set(train))))
    return images | find_frames_of_same_clips(train, images.difference(labelled))


@dataclass
class _Selector:
    splits: DatasetSplits
    legacy_lists: ImageLists
    validator: ImageValidator = field(default_factory=ImageValidator)

    def split_off_val(self, domain: Domain) -> list[str]:
        """Store the domain's val records, and return the images that remain for training."""
        if self.legacy_lists:
            domain.config = domain.config.model_copy(update={"background": True})
        train, val = (self._list_images(domain, name) for name in ("train", "val"))
        if "test" in domain.list_existing_splits() and not self.legacy_lists:
            test = set(domain.list_images("test"))
            train = [image for image in train if image not in test] or train
            train = self._remove_shared_clips(domain, train, "test", test.difference(train))
        if not domain.needs_holdout:
            val = self.validator.register_val_images(val)
            _require_objects(domain, "val", records := self.read_labelled(domain, "val", val))
            self.splits.val[domain.role] += records
            return self._remove_shared_clips(domain, train, "val", val)
        labelled = domain.find_labels("train")
        holdout = self.legacy_lists.get(f"{domain.role}-val")
        holdout = select_holdout_images(train, labelled) if holdout is None else holdout
        val = self.validator.register_val_images(image for image in train if image in holdout and image in labelled)
        if labelled:
            outcome = f"{len(val):,} images are held out" if val else "its labelled images are too few or too alike"
            if not val and any(map(parse_clip_id, labelled)):
                outcome += ", or in clips that are not reserved"
            self.splits.notes.append(f"The {domain.title} has no val split apart from train: {outcome}.")
        self.splits.val[domain.role] += self.read_labelled(domain, "train", val, "val")
        return [image for image in train if image not in holdout]

    def filter_train_images(self, domain: Domain, images: list[str], val_photos: list[str]) -> list[str]:
        """Return the valid `images` that are no copy of a val image."""
        images = self.validator.filter_train_images(images)
        if not self.legacy_lists:
            return self.validator.remove_reencoded_copies(images, val_photos, domain.role == "source")
        streams = ("source",) if domain.role == "source" else ("labelled", "unlabelled")
        listed = set().union(*(self.legacy_lists.get(name, ()) for name in streams))
        return [image for image in images if image in listed] or images

    def read_labelled(self, domain: Domain, split: SplitName, images: list[str], title: str = "") -> list[Record]:
        """Return the labelled records of `images`, and add their notes under `title` or `split`."""
        result = domain.read_records(split, images)
        self.splits.notes += result.format_notes(domain.title, title or split)
        return result.labelled

    def finish(self, data: DomainPair) -> None:
        """Add what the domains and the validator have collected."""
        for domain in data.domains:
            self.splits.intensity_ranges = domain.intensity_ranges or self.splits.intensity_ranges
            self.splits.notes += sorted(domain.reader.notes)
            self.splits.videos += domain.list_directory_videos()
        self.splits.notes += self.validator.format_notes()

    def _remove_shared_clips(self, domain: Domain, train: list[str], split: str, images: Iterable[str]) -> list[str]:
        """Return `train` without the clips that have a frame among `images`, which are those of `split`."""
        if not (shared := find_frames_of_same_clips(train, images)):
            return train
        example = os.path.basename(min(shared))
        if len(shared) == len(train) and self.splits.streams:
            raise YolonsaError(
                f"Every training image of the {domain.role}, such as {example}, is from a video that has frames in "
                f"{split}. Keep the {split} frames of some videos only, or add other videos."
            )
        self.splits.notes.append(
            f"{domain.role.capitalize()} train: {len(shared):,} frames, such as {example}, are not trained on, since "
            f"their videos have frames in {split}."
        )
        return [image for image in train if image not in shared]

    def _list_images(self, domain: Domain, split: SplitName) -> list[str]:
        result = domain.read_split(split, labels=False)
        self.splits.notes += result.format_notes(domain.title, split)
        return [record.image for record in result.records]


def describe_missing_objects(domain: Domain, split: str, records: list[Record]) -> str | None:
    """Return an error message if `records` have only ignore regions, or are a source's train split without a box."""
    if any((record.classes >= 0).any() for record in records):
        return None
    if any(len(record.classes) for record in records):
        cause = "has only ignore regions: crowds, difficult or hidden objects, or classes in ignore:"
    elif records and (domain.role, split) == ("source", "train"):
        cause = f"has no box of {', '.join(domain.names[:12])} in {len(records):,} labelled images"
    else:
        return None
    return f"{domain.reader.root}: the {domain.title}'s {split} split {cause}. Check its labels and classes."


def describe_missing_train_objects(sources: list[Domain], record_lists: list[list[Record]]) -> list[str]:
    """Return `describe_missing_objects` of each train split. One with `background: true` may rely on another's."""
    messages = [
        describe_missing_objects(source, "train", records)
        for source, records in zip(sources, record_lists, strict=True)
    ]
    return [
        message
        for source, message in zip(sources, messages, strict=True)
        if message and (all(messages) or not source.config.background)
    ]


def _require_objects(domain: Domain, split: str, records: list[Record]) -> None:
    if message := describe_missing_objects(domain, split, records):
        raise YolonsaError(message)


def _iterate_sampled(records: list[Record], target: list[str], sampling: str, seed: int) -> Iterator[Record]:
    if sampling == "matched":
        if not target:
            raise YolonsaError("sampling=matched needs target images to match. Give target=, or sampling=stratified.")
        return iterate_matched(records, seed, list(map(Record.create_unlabelled, target)))
    return (iterate_stratified if sampling == "stratified" and records else iterate_random)(records, seed)
