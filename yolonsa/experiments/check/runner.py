"""`check`: report dataset statistics and the gap between the domains, without training."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from yolonsa.config import CheckConfig
from yolonsa.datasets.accounting import describe_unused_files
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.io.images import read_image
from yolonsa.escaping import escape_unprintable
from yolonsa.experiments.check.advice import generate_advice
from yolonsa.experiments.check.domain_statistics import (
    MAX_DECODED_IMAGES,
    MAX_OPENED_IMAGES,
    TINY_BOX_PIXELS,
    DomainStatistics,
    compute_domain_statistics,
)
from yolonsa.files import check_output_outside_dataset, create_unique_directory, write_text
from yolonsa.reporting import plots
from yolonsa.reporting.detection_examples import THUMBNAIL_SIZE, draw_classes, encode_jpeg_picture, read_example
from yolonsa.reporting.page import MISSING, Picture, Section, Table, write_page
from yolonsa.reporting.scores import MAX_PLOTTED_CLASSES

logger = logging.getLogger(__name__)

CHANNELS = ("Brightness", "Red", "Green", "Blue")
MAX_LOGGED_LINES = 10
MAX_REPORT_LINES = 200
MAX_DISPLAYED_PAIRS = 3


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`.

    Attributes:
        folder: The output directory, which contains report.html.
        domains: Statistics of "source" and "target", where configured.
        problems: Invalid labels, each as "file:line: cause".
        advice: Recommendations in order of priority.
    """

    folder: Path
    domains: dict[str, DomainStatistics]
    problems: list[str]
    advice: list[str]


def check(config: CheckConfig) -> CheckResult:
    """Compute statistics and advice for the data in `config`, log them, and write a report to a new directory."""
    data = load_data(config.data, config.target, config.root)
    project = Path(config.project).expanduser()
    check_output_outside_dataset(
        project, (image for domain in data.domains for image in domain.list_images("train") + domain.list_images("val"))
    )
    check_output_outside_dataset(project, data.target.list_directory_videos() if data.target else ())
    problems: list[str] = []
    domains = {
        role: compute_domain_statistics(datasets, config.imgsz, problems)
        for role, datasets in data.domains_by_role.items()
    }
    for role, notes in describe_unused_files(data.domains).items():
        domains[role].notes.extend(notes)
    problems = list(dict.fromkeys(problems))
    data_keys = config.model_dump(include={"data", "target", "root"}, exclude_none=True)
    advice = generate_advice(domains, problems, config.imgsz, data_keys)
    unreadable = [error for domain in domains.values() for error in domain.unreadable]
    pairs = [pair for domain in domains.values() for pair in domain.duplicates]

    output_directory = create_unique_directory(project, config.name or "check")
    count_section, gap_section = (
        _build_count_section(domains, data.names),
        _build_gap_section(domains, data.names, config.imgsz),
    )
    for table in (*count_section.tables, gap_section.tables[0]):
        table.log()
        logger.info("")
    for note in count_section.items:
        logger.info("%s", escape_unprintable(note))
    finding_sections = [
        _report_findings("Bad labels", problems, "in the label files", output_directory),
        _report_findings(
            "Unreadable images",
            unreadable,
            f"in {sum(domain.opened_count for domain in domains.values()):,} images opened",
            output_directory,
        ),
        _report_duplicates(pairs, sum(domain.compared_count for domain in domains.values()), output_directory),
    ]
    images = " and ".join(f"{domain.train.images + domain.val.images:,} {role}" for role, domain in domains.items())
    summary = f"{images} images. Bad labels: {len(problems):,}. Near-duplicates: {len(pairs):,}."
    sections = [Section("Advice", items=advice), _build_example_section(domains, data.names), count_section]
    sections += [gap_section, *finding_sections]
    title = f"Check of {Path(str(config.data or config.target)).name}"
    report_path = write_page(output_directory, title, summary, sections, data.drawn)
    logger.info("Report%s: %s\n\nAdvice", " on drawn data" if data.drawn else "", report_path)
    for line in advice:
        logger.info("- %s", escape_unprintable(line))
    return CheckResult(output_directory, domains, problems, advice)


def _build_example_section(domains: dict[str, DomainStatistics], names: list[str]) -> Section:
    image_rows, read_errors = [], list[str]()
    for role, domain in domains.items():
        pictures = [
            draw_classes(Path(record.image).name, image, record, names)
            if record.labelled
            else encode_jpeg_picture(f"{Path(record.image).name}: unlabelled", image)
            for record in domain.examples
            if (image := read_example(record.image, read_errors)) is not None
        ]
        image_rows.append((role.capitalize(), pictures))
    text = "Random images, with their labels as they were read. Compare what each domain's boxes include."
    return Section("Samples", text, read_errors, image_rows=image_rows)


def _build_count_section(domains: dict[str, DomainStatistics], names: list[str]) -> Section:
    splits = {f"{role} {name}": getattr(domain, name) for role, domain in domains.items() for name in ("train", "val")}
    images = [
        [title, *(f"{getattr(split, key):,}" for split in splits.values())]
        for title, key in (("all", "images"), ("labelled", "labelled"), ("with no box", "background"))
    ]
    boxes = [
        [name, *(f"{split.boxes[name]:,}" if split.labelled else MISSING for split in splits.values())]
        for name in names
    ]
    frequent_names = sorted(names, key=lambda name: -sum(domain.count_boxes(name) for domain in domains.values()))[
        :MAX_PLOTTED_CLASSES
    ]
    percentages = [
        (role, name, 100 * domain.count_boxes(name) / total)
        for role, domain in domains.items()
        if (total := sum(map(domain.count_boxes, names)))
        for name in frequent_names
    ]
    frame = pd.DataFrame(percentages, columns=["domain", "class", "% of the domain's boxes"])
    return Section(
        "Counts",
        items=[note for domain in domains.values() for note in domain.notes],
        tables=[Table(["images", *splits], images), Table(["boxes", *splits], boxes)],
        pictures=[plots.plot_bars("Most frequent classes", frame)] if percentages and len(names) > 1 else [],
    )


def _build_gap_section(domains: dict[str, DomainStatistics], names: list[str], imgsz: int) -> Section:
    def format_median(sizes: np.ndarray) -> str:
        return f"{np.median(sizes):.0f}" if len(sizes) else MISSING

    domain_list = list(domains.values())
    rows = [
        [f"mean {name.lower()}", *(f"{domain.means[row]:.0f}" for domain in domain_list)]
        for row, name in enumerate(CHANNELS)
    ]
    rows += [
        [f"median box at imgsz={imgsz}, pixels", *(format_median(domain.sizes) for domain in domain_list)],
        [
            f"boxes under {TINY_BOX_PIXELS} pixels",
            *(
                f"{(domain.sizes < TINY_BOX_PIXELS).mean():.0%}" if len(domain.sizes) else MISSING
                for domain in domain_list
            ),
        ],
    ]
    tables = [Table(["statistic", *domains], rows)]
    if len(names) > 1:
        rows = [
            [name, *(format_median(domain.sizes[domain.classes == index]) for domain in domain_list)]
            for index, name in enumerate(names)
        ]
        tables.append(Table(["median box, pixels", *domains], rows))
    pictures = []
    for row, channel in enumerate(CHANNELS):
        curves = [
            pd.DataFrame({"domain": role, "intensity": domain.levels, "% of pixels": 100 * domain.histograms[row]})
            for role, domain in domains.items()
        ]
        pictures.append(plots.plot_lines(channel, pd.concat(curves, ignore_index=True)))
    text = (
        f"Intensities, from 0 to 255, come from up to {MAX_DECODED_IMAGES} images per domain, "
        f"and sizes from up to {MAX_OPENED_IMAGES:,}. "
        "A box's size is the square root of its area."
    )
    return Section("Domain gap", text, tables=tables, pictures=[*pictures, *_plot_box_sizes(domains, imgsz)])


def _plot_box_sizes(domains: dict[str, DomainStatistics], imgsz: int) -> list[Picture]:
    edges = np.geomspace(1, imgsz, 25)
    curves = [
        pd.DataFrame(
            {
                "domain": role,
                "size, pixels": np.sqrt(edges[1:] * edges[:-1]),
                "% of boxes": 100 * np.histogram(domain.sizes.clip(1, imgsz), edges)[0] / len(domain.sizes),
            }
        )
        for role, domain in domains.items()
        if len(domain.sizes)
    ]
    if not curves:
        return []
    frame = pd.concat(curves, ignore_index=True)
    return [plots.plot_lines(f"Box sizes at imgsz={imgsz}", frame, log_axes="x", colours=plots.create_palette(domains))]


def _report_findings(title: str, lines: list[str], scope: str, output_directory: Path) -> Section:
    """Write all `lines` to a file, log the first `MAX_LOGGED_LINES`, and return their report section."""
    if not lines:
        logger.info("%s: none %s.", title, scope)
        return Section(title, f"None {scope}.")
    path = output_directory / f"{title.lower().replace(' ', '-')}.txt"
    write_text(path, "".join(f"{escape_unprintable(line)}\n" for line in lines))
    logger.info("%s: %s %s, listed in %s", title, f"{len(lines):,}", scope, path)
    for line in lines[:MAX_LOGGED_LINES]:
        logger.info("  %s", escape_unprintable(line))
    return Section(title, f"{len(lines):,} {scope}, all listed in {path.name}.", lines[:MAX_REPORT_LINES])


def _report_duplicates(pairs: list[tuple[str, str]], compared_count: int, output_directory: Path) -> Section:
    lines = [f"{train} is similar to {val}" for train, val in pairs]
    section = _report_findings(
        "Near-duplicates", lines, f"between train and val, in {compared_count:,} images compared", output_directory
    )
    image_rows = [
        (
            Path(val).name,
            [
                encode_jpeg_picture(f"Train: {Path(train).name}", read_image(train, THUMBNAIL_SIZE)),
                encode_jpeg_picture("Val", read_image(val, THUMBNAIL_SIZE)),
            ],
        )
        for train, val in pairs[:MAX_DISPLAYED_PAIRS]
    ]
    return replace(section, image_rows=image_rows)
