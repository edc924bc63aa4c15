"""Recommendations derived from the statistics of `check`."""

from collections.abc import Iterator
from math import ceil

import numpy as np

from yolonsa.datasets.loading.tiling import Tiling
from yolonsa.engine.inference.tile_selection import select_tiling
from yolonsa.escaping import format_command
from yolonsa.experiments.check.domain_statistics import TINY_BOX_PIXELS, DomainStatistics

MIN_VAL_IMAGES = 100
MIN_VAL_BOXES = 20
MIN_BOXES_FOR_MEDIAN = 20
MAX_TINY_BOX_FRACTION = 0.1
MAX_BOX_SIZE_RATIO = 1.5
MAX_CLASS_IMBALANCE = 50
MAX_INTENSITY_DIFFERENCE = 20  # on the scale 0 to 255
MAX_TRANSPARENT_FRACTION = 0.1  # the histogram of a transparent render shows its objects' colours, not its lighting
MAX_IMGSZ = 1536


def generate_advice(
    domains: dict[str, DomainStatistics], problems: list[str], imgsz: int, data_keys: dict[str, str]
) -> list[str]:
    """Return recommendations in order of priority.

    Args:
        domains: Statistics by role, "source" or "target".
        problems: Invalid labels, each as "file:line: cause".
        imgsz: The training image size at which box sizes were measured.
        data_keys: The keys that name the data, for the recommended commands.
    """
    source, target = domains.get("source"), domains.get("target")
    advice = []
    if problems:
        advice.append(f"Fix the bad labels ({len(problems):,}): training stops at the first one.")
    for role, domain in domains.items():
        advice += _advise_on_files(role, domain)
    advice += _advise_on_classes(source, target)
    source_records, target_records = (domain.train_records if domain else [] for domain in (source, target))
    tiling = select_tiling("auto", imgsz, source_records, target_records)
    advice += _advise_on_tiling(tiling, target)
    if not tiling.tile:  # tiled training changes the object sizes of both domains
        for role, domain in domains.items():
            advice += _advise_on_tiny_boxes(role, domain, imgsz)
        if source and target:
            advice += _advise_on_object_sizes(source, target)
    if source and target:
        advice += _advise_on_lighting(source, target)
    return [*advice, *_advise_on_target_labels(target), *_advise_on_training(source, target, data_keys)]


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def _advise_on_files(role: str, domain: DomainStatistics) -> Iterator[str]:
    if domain.unreadable:
        yield (
            f"Replace the {role} images that cannot be read "
            f"({len(domain.unreadable):,} of {domain.opened_count:,} opened): "
            "training skips them."
        )
    if domain.duplicates:
        yield (
            f"Split the {role} by video or by scene: near-duplicates between train and val ({len(domain.duplicates):,} "
            "pairs) inflate its score. Training excludes exact copies only."
        )


def _advise_on_classes(source: DomainStatistics | None, target: DomainStatistics | None) -> Iterator[str]:
    if source and source.train.images:
        box_counts = source.train.boxes
        if absent := [name for name, count in box_counts.items() if not count]:
            yield (
                f"The source has no training box of {_format_names(absent)}. "
                "Render some, or map their names in classes:."
            )
        if rare := [
            name for name, count in box_counts.items() if 0 < count * MAX_CLASS_IMBALANCE < max(box_counts.values())
        ]:
            yield (
                f"The source's most frequent class has over {MAX_CLASS_IMBALANCE} times the boxes of "
                f"{_format_names(rare)}. Render more of those, and keep sampling=stratified when you set samples=."
            )
    if target and target.train.labelled + target.val.labelled:
        if absent := [name for name in target.val.boxes if not target.count_boxes(name)]:
            yield (
                f"The target has no box of {_format_names(absent)}, so its score excludes those classes. "
                "Label some, or map their names in classes:."
            )
        underrepresented = [
            name for name, count in target.val.boxes.items() if count < MIN_VAL_BOXES and name not in absent
        ]
        if underrepresented and target.val.labelled:
            yield (
                f"Label more target val boxes of {_format_names(underrepresented)}: "
                f"below {MIN_VAL_BOXES}, AP has high variance."
            )


def _advise_on_tiling(tiling: Tiling, target: DomainStatistics | None) -> Iterator[str]:
    if tiling.description and target and not any(target.train.boxes.values()):
        yield (
            "The photos are large, so keep tile=auto: train measures their objects with a trained model=, and divides "
            f"them into tiles if those are small. Without one it selects {tiling.description}"
        )
    elif tiling.tile:
        yield f"Train on tiles, as the default tile=auto does. It selects {tiling.description}"


def _advise_on_tiny_boxes(role: str, domain: DomainStatistics, imgsz: int) -> Iterator[str]:
    if len(domain.sizes) and (tiny_fraction := (domain.sizes < TINY_BOX_PIXELS).mean()) > MAX_TINY_BOX_FRACTION:
        required_imgsz = 32 * ceil(imgsz * TINY_BOX_PIXELS / np.quantile(domain.sizes, MAX_TINY_BOX_FRACTION) / 32)
        action = (
            f"Train at imgsz={required_imgsz}"
            if required_imgsz <= MAX_IMGSZ
            else f"Train with tile={imgsz} if the images are larger than that, or remove those labels"
        )
        yield (
            f"{action}: at imgsz={imgsz}, {tiny_fraction:.0%} of the {role}'s boxes are under {TINY_BOX_PIXELS} pixels."
        )


def _advise_on_object_sizes(source: DomainStatistics, target: DomainStatistics) -> Iterator[str]:
    ratios = {}
    for index, name in enumerate(source.train.boxes):
        source_sizes, target_sizes = (domain.sizes[domain.classes == index] for domain in (source, target))
        if min(len(source_sizes), len(target_sizes)) >= MIN_BOXES_FOR_MEDIAN:
            ratios[name] = np.median(target_sizes) / np.median(source_sizes)
    for comparison, direction, exponent in (("larger", "closer", 1), ("smaller", "further back", -1)):
        if mismatched := [
            f"{name} {ratio**exponent:.1f}x" for name, ratio in ratios.items() if ratio**exponent > MAX_BOX_SIZE_RATIO
        ]:
            yield (
                f"Objects are {comparison} in the target ({_format_names(mismatched)}). "
                f"Move the virtual camera {direction}."
            )


def _advise_on_lighting(source: DomainStatistics, target: DomainStatistics) -> Iterator[str]:
    if source.transparent_fraction > MAX_TRANSPARENT_FRACTION or not (
        source.histograms.any() and target.histograms.any()
    ):
        return
    brightness, *colours = target.means - source.means
    if abs(brightness) > MAX_INTENSITY_DIFFERENCE:
        yield (
            f"The target is {'brighter' if brightness > 0 else 'darker'} ({target.means[0]:.0f} against the source's "
            f"{source.means[0]:.0f} of 255). Match the renders' lighting, or try sampling=matched with samples=."
        )
    if np.ptp(colours) > MAX_INTENSITY_DIFFERENCE:
        more, less = (("red", "green", "blue")[int(select_index(colours))] for select_index in (np.argmax, np.argmin))
        yield f"The target has more {more} and less {less} than the source. Match the renders' white balance."


def _advise_on_target_labels(target: DomainStatistics | None) -> Iterator[str]:
    if not target:
        yield "Set target= to a directory of real photos, labelled or not, to measure the domain gap and adapt."
        return
    if not target.val.labelled and not target.train.labelled:
        yield (
            f"Label about {MIN_VAL_IMAGES} real photos as a val split, to measure the gain from adaptation. "
            "Without one, a run shows its detections, and writes a sample to label afterwards."
        )
    elif not target.val.images:
        yield "Add a target val split from other scenes. Until then, training holds out a fifth of its labels."
    elif target.val.labelled < MIN_VAL_IMAGES:
        yield (
            f"Label more target val images: with {target.val.labelled}, only large differences are significant. "
            f"Aim for {MIN_VAL_IMAGES} or more."
        )
    if not target.train.images:
        yield "Add a target train split: adaptation requires target images, labelled or not."


def _advise_on_training(
    source: DomainStatistics | None, target: DomainStatistics | None, data_keys: dict[str, str]
) -> Iterator[str]:
    command = format_command("train", **data_keys, **({} if source else {"model": "WEIGHTS.pt"}))
    yield f"Train with the default scheme, auto: {command}"
    # A comparison is ranked on target val boxes alone, and whether a holdout has any is known only in training.
    if source and target and target.train.images and any(target.val.boxes.values()):
        command = format_command("compare", **data_keys, scheme="source,auto", seed="0,1,2")
        yield f"To measure its gain over training on the source alone: {command}"
