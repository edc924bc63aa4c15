"""Example photos with their boxes. No text is drawn on a photo, where it would cover objects; a legend follows it."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from yolonsa.config.field_types import DEFAULT_CONF
from yolonsa.constants import IGNORE
from yolonsa.datasets.io.images import read_image, read_image_size
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.error_analysis import BOX_COLUMNS, ErrorAnalysis, Outcome, analyse_errors
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.reporting.drawing import Colour, draw_outlines, format_colour, get_class_colour
from yolonsa.reporting.page import Picture, Section, encode_data_uri

MAX_COMPARED_IMAGES = 1000
THUMBNAIL_SIZE = 640
OUTCOME_COLOURS: dict[str, Colour] = {"correct": (0, 220, 255), "false": (255, 50, 90), "missed": (255, 220, 0)}


def get_thresholds(score: Score, names: list[str]) -> NDArray[np.float32]:
    """Return the (classes,) thresholds that `score` suggests, or `DEFAULT_CONF` if it suggests none."""
    thresholds = score.suggest_thresholds(names)
    return np.array([thresholds.get(name, DEFAULT_CONF) for name in names], np.float32)


def build_comparison_section(evaluations: dict[str, Evaluation]) -> Section:
    """Show the val images with the largest gains, the largest losses and the most false negatives.

    Args:
        evaluations: One or two evaluations of the same images, by caption. The last is the final model's.

    Returns:
        One row for each selected image: its ground truth, then its outcomes in each evaluation.
    """
    image_sets = ({record.image for record in evaluation.records} for evaluation in evaluations.values())
    images = sample_evenly(sorted(set.intersection(*image_sets)), MAX_COMPARED_IMAGES)
    analyses = {}
    for caption, evaluation in evaluations.items():
        final = _select_images(evaluation, images)
        analyses[caption] = analyse_errors(final, get_thresholds(final.score, final.names))
    counts = [_count_outcomes(analysis, len(images)) for analysis in analyses.values()]
    before, after = counts[0], counts[-1]
    gains = (after["correct"] - after["false"]) - (before["correct"] - before["false"])
    reasons_by_image: dict[int, list[str]] = {}
    for reason, values, max_count in (
        ("Largest gain", gains, 3),
        ("Largest loss", -gains, 2),
        ("Most false negatives", after["missed"], 3),
    ):
        for index in np.argsort(-values, kind="stable")[:max_count].tolist():
            if values[index] > 0:
                reasons_by_image.setdefault(index, []).append(reason)

    image_rows, read_errors = [], list[str]()
    for index, reasons in (reasons_by_image or {0: ["No false negatives"]}).items():
        record = final.records[index]
        if (image := read_example(record.image, read_errors)) is not None:
            pictures = [draw_classes("Ground truth", image, record, final.names)]
            pictures += [_draw_outcomes(caption, image, analysis, index) for caption, analysis in analyses.items()]
            image_rows.append((f"{', '.join(reasons).capitalize()}: {Path(record.image).name}", pictures))
    text = (
        f"Selected from {len(images):,} target val images. Each model is shown at its own suggested thresholds. "
        "A detection is correct if it matches a labelled box of its class at IoU 0.5."
    )
    title = "Before and after" if len(evaluations) > 1 else "False negatives"
    return Section(title, text, read_errors, image_rows=image_rows)


def _select_images(evaluation: Evaluation, images: list[str]) -> Evaluation:
    indices = {record.image: index for index, record in enumerate(evaluation.records)}
    records, detections = evaluation.records, evaluation.detections
    return Evaluation(
        evaluation.names,
        [records[indices[image]] for image in images],
        [detections[indices[image]] for image in images],
        evaluation.metric,
    )


def _group_outcomes(analysis: ErrorAnalysis) -> dict[str, NDArray[np.float64]]:
    """Return (N, 5) rows of an image index and a box, for each key of `OUTCOME_COLOURS`."""
    is_correct = analysis.detections["outcome"] == Outcome.CORRECT
    frames = {
        "correct": analysis.detections[is_correct],
        "false": analysis.detections[~is_correct],
        "missed": analysis.objects[analysis.objects["outcome"] != Outcome.CORRECT],
    }
    return {name: frame[["image", *BOX_COLUMNS]].to_numpy() for name, frame in frames.items()}


def _count_outcomes(analysis: ErrorAnalysis, image_count: int) -> dict[str, NDArray[np.intp]]:
    groups = _group_outcomes(analysis)
    return {name: np.bincount(rows[:, 0].astype(int), minlength=image_count) for name, rows in groups.items()}


def _draw_outcomes(caption: str, image: NDArray[np.uint8], analysis: ErrorAnalysis, image_index: int) -> Picture:
    boxes = {name: rows[rows[:, 0] == image_index, 1:] for name, rows in _group_outcomes(analysis).items()}
    return _draw_groups(caption, image, [(name, OUTCOME_COLOURS[name], rows) for name, rows in boxes.items()])


def draw_classes(caption: str, image: NDArray[np.uint8], boxes: Record | Detections, names: list[str]) -> Picture:
    """Outline `boxes` on the (H, W, 3) RGB `image` in their classes' colours, with a count for each in the legend."""
    groups = [
        ("ignored" if index == IGNORE else names[index], get_class_colour(index), boxes.boxes[boxes.classes == index])
        for index in np.unique(boxes.classes).tolist()
    ]
    return _draw_groups(caption if groups else f"{caption}: no box", image, groups)


def _draw_groups(caption: str, image: NDArray[np.uint8], groups: list[tuple[str, Colour, NDArray]]) -> Picture:
    for _, colour, boxes in reversed(groups):
        image = draw_outlines(image, boxes * np.tile(image.shape[1::-1], 2), [colour] * len(boxes))
    legend = {f"{name}: {len(boxes)}": format_colour(colour) for name, colour, boxes in groups}
    return Picture(caption, encode_jpeg_picture(caption, image).uri, legend)


def read_example(path: str, read_errors: list[str], long_side: int = THUMBNAIL_SIZE) -> NDArray[np.uint8] | None:
    """Return the (H, W, 3) RGB image, or None after appending a message to `read_errors`, as for a moved dataset."""
    try:
        return read_image(path, min(long_side, max(THUMBNAIL_SIZE, *read_image_size(path))))
    except OSError, YolonsaError:
        read_errors.append(f"{path} is not readable.")
        return None


def encode_jpeg_picture(caption: str, image: NDArray[np.uint8]) -> Picture:
    """Encode an (H, W, 3) RGB image as a JPEG data URI."""
    # Chroma subsampling would blur the colours of thin outlines.
    options = [cv2.IMWRITE_JPEG_QUALITY, 80, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    _, jpeg = cv2.imencode(".jpg", image[..., ::-1], options)
    return Picture(caption, encode_data_uri("jpeg", jpeg.tobytes()))
