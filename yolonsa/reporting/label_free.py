"""The evidence of a run without target val labels, for the report and the terminal."""

from pathlib import Path

import numpy as np

from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.escaping import format_command
from yolonsa.evaluation.label_free import LabelFreeEvidence, ScoreSample
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.detection_examples import DEFAULT_CONF, draw_classes, read_example
from yolonsa.reporting.headline import format_stage_caption, join_items
from yolonsa.reporting.page import MISSING, Section, Table

PREDICTION_DIRECTORY_NAME = "predictions"
SAMPLE_DIRECTORY_NAME = "to-label"
SHOWN_IMAGE_COUNT = 4


def describe_detections(evidence: LabelFreeEvidence) -> str:
    """Return the headline: the final model's detections, against those of the earlier model."""
    *earlier, (_, final) = evidence.detections.items()
    text = f"best.pt detects {sum(final.values()):,} objects in {_describe_images(evidence)}"
    for name, counts in earlier:
        scope = "" if counts.keys() == final.keys() else f" of {join_items(list(counts))}"
        text += f", against {sum(counts.values()):,}{scope} {format_stage_caption(name, is_capitalised=False)}"
    undetected = [name for name, count in final.items() if not count]
    return f"{text}." + (f" It detects no {join_items(undetected)}." if undetected and len(final) > 1 else "")


def _describe_images(evidence: LabelFreeEvidence) -> str:
    return f"{evidence.images:,} {'tiles of ' * evidence.is_tiled}target photos"


def build_photo_section(run_directory: Path, evidence: LabelFreeEvidence) -> Section:
    """Show evenly spaced photos with the stored detections of each stage in `evidence`."""
    predictions = {
        name: Evaluation.load(run_directory / PREDICTION_DIRECTORY_NAME / f"{name}.npz") for name in evidence.detections
    }
    final = list(predictions.values())[-1]
    has_detections = np.any([[len(image.classes) for image in item.detections] for item in predictions.values()], 0)
    indices = np.flatnonzero(has_detections).tolist() or range(len(final.records))
    image_rows, read_errors = [], list[str]()
    for index in sample_evenly(indices, SHOWN_IMAGE_COUNT):
        if (image := read_example(path := final.records[index].image, read_errors)) is not None:
            pictures = [
                draw_classes(format_stage_caption(name), image, item.detections[index], item.names)
                for name, item in predictions.items()
            ]
            image_rows.append((Path(path).name, pictures))
    text = (
        f"Detections with conf > {DEFAULT_CONF}. {has_detections.sum():,} of the {_describe_images(evidence)} "
        "have any, and these are evenly spaced among them."
    )
    title = "Real photos, before and after" if len(predictions) > 1 else "Real photos"
    return Section(title, text, read_errors, image_rows=image_rows)


def build_measurement_sections(run_directory: Path, evidence: LabelFreeEvidence) -> list[Section]:
    """Build the sections without pictures: detections by class, agreement, and the sample to label."""
    names = list(list(evidence.detections.values())[-1])

    def build_table(columns: dict[str, dict], number_format: str) -> Table:
        rows = [
            [name, *(format(cells[name], number_format) if name in cells else MISSING for cells in columns.values())]
            for name in names
        ]
        return Table(["class", *columns], rows)

    counts = {format_stage_caption(name, is_capitalised=False): row for name, row in evidence.detections.items()}
    text = f"In {_describe_images(evidence)}, with conf > {DEFAULT_CONF}. More is not necessarily better."
    sections = [Section("Detections", text, tables=[build_table(counts, ",")])]
    if evidence.agreement:
        text = (
            "The percentage of two models' boxes that match at IoU 0.5. If it is low, at least one is wrong. "
            "A high value is not accuracy: best.pt learnt from the others, errors included."
        )
        sections.append(Section("Agreement", text, tables=[build_table(evidence.agreement, ".0f")]))
    if evidence.sample:
        sections.append(_build_sample_section(run_directory, evidence.sample))
    return sections


def _build_sample_section(run_directory: Path, sample: ScoreSample) -> Section:
    directory = run_directory / SAMPLE_DIRECTORY_NAME
    items = []
    if sample.margin is None:
        items.append("best.pt detects nothing, so the width of the score's interval cannot be forecast.")
    else:
        items.append(
            f"The 95% interval of AP50 would be about ±{sample.margin:.0f} points, if the photos have the "
            f"{sample.objects:,} objects that best.pt's scores sum to. Four times the objects halve it. "
            "The forecast treats each class's AP as a proportion near 50%, and can be off by a factor of 2."
        )
    if sample.scenes < sample.images:
        items.append(f"The photos are alike (distinct views: {sample.scenes:,}): the score holds for those only.")
    items.append("The photos are from the site that the run adapted to, so another site may score lower.")
    text = (
        f"{directory} has {sample.images:,} random, de-duplicated photos. Label every object in YOLO format, "
        "save an empty label file for a photo without objects, and run:"
    )
    command = format_command("val", model=run_directory / "weights" / "best.pt", target=directory)
    return Section("To get a score", text, items, command=command)
