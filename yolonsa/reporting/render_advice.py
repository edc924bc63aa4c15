"""What to render next: advice from the largest groups of val errors, with crops, and from the box conventions."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.evaluation.error_analysis import BOX_COLUMNS, SIZE_NAMES, ErrorAnalysis, Outcome, measure_box_ratios
from yolonsa.evaluation.matching import compute_ious
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.reporting.detection_examples import OUTCOME_COLOURS, encode_jpeg_picture, get_thresholds, read_example
from yolonsa.reporting.drawing import Colour, draw_outlines
from yolonsa.reporting.headline import join_items
from yolonsa.reporting.page import Picture, Section

MAX_GROUPS = 5
MIN_GROUP_FRACTION = 0.05  # of all errors
CROPS_PER_GROUP = 6
CROP_SIZE = 192
CROP_CONTEXT = 1.8  # a crop's side, relative to the box's longer side
MIN_DECODED_SIZE, MAX_DECODED_SIZE = 320, 4096
MAX_SOURCE_SHARE_RATIO = 0.67  # a size with a smaller share of the source's boxes than this times the target's is rare
MAX_BOX_RATIO = 1.12  # boxes that differ by this factor on both axes have an IoU of 0.8
MAX_LISTED_RATIOS = 8
MAX_LISTED_PAIRS = 3
MAX_CAPTION_LENGTH = 22


def describe_box_conventions(stage_name: str, evaluation: Evaluation, score: Score) -> list[str]:
    """Return a line on the classes whose target boxes differ systematically from those that a stage predicts, if any.

    Args:
        stage_name: A stage that has learnt its box convention from the source or from the initial model.
        evaluation: Its detections on the target val images.
        score: The score of `evaluation`.
    """
    ratios = measure_box_ratios(evaluation, get_thresholds(score, evaluation.names))
    differences = [
        f"{name} {width:.2f} x {height:.2f}"
        for name, (width, height) in ratios.items()
        if np.abs(np.log([width, height])).max() > np.log(MAX_BOX_RATIO)
    ]
    if not differences:
        return []
    return [
        "The box conventions may differ. The median width x height of the target's labels, relative to the boxes "
        f"of stage {stage_name}: {join_items(differences, MAX_LISTED_RATIOS)}. That lowers AP50 and, more so, AP50-95. "
        "Give both domains' boxes the same margin, or train on some labelled photos."
    ]


def build_advice_section(
    analysis: ErrorAnalysis, images: list[str], source_box_counts: dict[str, list[int]], conventions: list[str]
) -> Section:
    """Build advice and a row of crops for each of the largest groups of errors.

    Args:
        analysis: The errors of best.pt.
        images: The path of each image of `analysis`.
        source_box_counts: The result of `count_boxes_by_size` for the source's training images, or empty if unknown.
        conventions: The result of `describe_box_conventions`.

    Returns:
        The section.
    """
    errors, items, image_rows, read_errors = analysis.errors, list(conventions), [], list[str]()
    for group in _select_error_groups(errors):
        heading, action = _advise_on_group(group, analysis, source_box_counts, bool(conventions))
        items.append(f"{heading} ({len(group) / len(errors):.0%} of the errors). {action}")
        image_rows.append((heading, list(_crop_examples(group, analysis, images, read_errors))))
    text = "best.pt makes no error."
    if len(errors):
        text = "The largest groups of errors. In the crops, a label is yellow and a false detection is red."
    items += dict.fromkeys(read_errors)
    return Section("What to render next", text, items, image_rows=image_rows, has_crops=True)


def _select_error_groups(errors: pd.DataFrame) -> list[pd.DataFrame]:
    """Return the largest groups, which always include the largest of misses and the largest of false positives."""
    is_missed = errors["outcome"] == Outcome.MISSED
    # Wrong classes form one group, since their pairs can be too many for any to be large.
    classes = errors["class"].where(errors["outcome"] != Outcome.WRONG_CLASS, -1)
    grouped = errors.groupby(["outcome", classes, errors["size"].where(is_missed, -1)])
    groups = sorted((group for _, group in grouped), key=len, reverse=True)
    flags = [bool(is_missed[group.index[0]]) for group in groups]
    indices = sorted(flags.index(flag) for flag in set(flags))
    indices += [index for index, group in enumerate(groups) if len(group) >= MIN_GROUP_FRACTION * len(errors)]
    return [groups[index] for index in sorted(list(dict.fromkeys(indices))[:MAX_GROUPS])]


def _advise_on_group(
    group: pd.DataFrame, analysis: ErrorAnalysis, source_box_counts: dict[str, list[int]], has_conventions: bool
) -> tuple[str, str]:
    """Return a description of `group`, and the action that addresses it."""
    outcome, class_index, size = map(int, group[["outcome", "class", "size"]].iloc[0])
    names, name, count = analysis.names, analysis.names[class_index], f"{len(group):,}"
    match Outcome(outcome):
        case Outcome.MISSED:
            sizes = analysis.objects["size"][analysis.objects["class"] == class_index]
            heading = f"Missed {name}, {SIZE_NAMES[size]}: {count} of {(sizes == size).sum():,}"
            return heading, _advise_on_misses(name, size, (sizes == size).mean(), source_box_counts.get(name))
        case Outcome.WRONG_CLASS:
            pair_counts = group.value_counts(["other_class", "class"]).head(MAX_LISTED_PAIRS).items()
            pairs = ", ".join(f"{names[true]} as {names[other]} ({total:,})" for (true, other), total in pair_counts)
            action = f"The commonest: {pairs}. Render each pair in the same scenes, with what distinguishes it."
            return f"Wrong class: {count}", action
        case Outcome.POOR_BOX:
            action = "Compare how each domain boxes occluded and adjacent objects, and render more of those."
            return f"Poor boxes of {name}: {count}", "Fix the box conventions first." if has_conventions else action
        case Outcome.DUPLICATE:
            return f"Duplicates of {name}: {count}", "No renders are needed: lower iou= in predict."
        case _:
            action = (
                "Render objects like the crops as unlabelled distractors, or correct the val labels that lack them."
            )
            return f"Background detected as {name}: {count}", action


def _advise_on_misses(name: str, size: int, target_share: float, source_counts: list[int] | None) -> str:
    if source_counts is None:
        return f"Render {name} at this size, with the appearance and occlusion of the crops."
    if not sum(source_counts):
        return f"The source has no box of {name}. Render some."
    source_share = source_counts[size] / sum(source_counts)
    shares = f"This size is {target_share:.0%} of the class in the target and {source_share:.0%} in the source"
    if source_share < MAX_SOURCE_SHARE_RATIO * target_share:
        distance = "nearer to" if size > np.argmax(source_counts) else "further from"
        return f"{shares}: render more of it, {distance} the camera."
    return f"{shares}, so add the appearance and occlusion of the crops."


def _crop_examples(
    group: pd.DataFrame, analysis: ErrorAnalysis, images: list[str], read_errors: list[str]
) -> Iterator[Picture]:
    """Yield crops from distinct images: evenly spaced misses, or the highest-scoring false positives."""
    outcome = group["outcome"].iloc[0]
    rows = group.sort_values("score", ascending=False, kind="stable").drop_duplicates("image").to_dict("records")
    for row in sample_evenly(rows, CROPS_PER_GROUP) if outcome == Outcome.MISSED else rows[:CROPS_PER_GROUP]:
        boxes, path = np.array([[row[column] for column in BOX_COLUMNS]]), images[row["image"]]
        colours = [OUTCOME_COLOURS["missed" if outcome == Outcome.MISSED else "false"]]
        if outcome == Outcome.POOR_BOX:
            is_candidate = (analysis.objects[["image", "class"]] == [row["image"], row["class"]]).all(axis=1)
            labels = analysis.objects[is_candidate][BOX_COLUMNS].to_numpy()
            boxes = np.vstack([boxes, labels[compute_ious(boxes, labels).argmax()]])
            colours.append(OUTCOME_COLOURS["missed"])
        long_side = np.clip(CROP_SIZE / max(*(boxes[0, 2:] - boxes[0, :2]), 1e-6), MIN_DECODED_SIZE, MAX_DECODED_SIZE)
        if (image := read_example(path, read_errors, int(long_side))) is None:
            continue
        caption = Path(path).name  # the names of video frames differ at the end
        caption = caption if len(caption) <= MAX_CAPTION_LENGTH else f"…{caption[-MAX_CAPTION_LENGTH:]}"
        description = "" if outcome == Outcome.MISSED else f"conf {row['score']:.2f}"
        if outcome == Outcome.WRONG_CLASS:
            description = f"{analysis.names[row['other_class']]} as {analysis.names[row['class']]}, {description}"
        yield replace(encode_jpeg_picture(caption, _crop_boxes(image, boxes, colours)), description=description)


def _crop_boxes(image: np.ndarray, boxes: np.ndarray, colours: list[Colour]) -> np.ndarray:
    """Return the (CROP_SIZE, CROP_SIZE, 3) square around the (N, 4) normalised xyxy `boxes`, with their outlines."""
    corners = boxes.reshape(-1, 2) * image.shape[1::-1]
    scale = CROP_SIZE / np.clip(CROP_CONTEXT * np.ptp(corners, axis=0).max(), 8, max(image.shape[:2]))
    offset = (CROP_SIZE - scale * (corners.min(0) + corners.max(0))) / 2
    matrix = np.column_stack([scale * np.eye(2), offset])
    crop = cv2.warpAffine(image, matrix, (CROP_SIZE, CROP_SIZE), borderValue=(243, 245, 248))
    return draw_outlines(crop, (scale * corners + offset).reshape(-1, 4), colours)
