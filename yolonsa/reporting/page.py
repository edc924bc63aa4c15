"""The elements of a report, rendered as one HTML file or as terminal tables."""

import logging
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.table import Table as RichTable
from rich.text import Text

from yolonsa.escaping import escape_unprintable
from yolonsa.files import write_text
from yolonsa.terminal import format_table

logger = logging.getLogger(__name__)

MISSING = "-"


def encode_data_uri(subtype: str, content: bytes) -> str:
    """Return `content` as a base64 data URI of the media type image/`subtype`."""
    return f"data:image/{subtype};base64,{b64encode(content).decode()}"


def format_percent(value: float | None) -> str:
    """Format `value` with one decimal, or return `MISSING` for None."""
    return MISSING if value is None else f"{value:.1f}"


@dataclass(frozen=True)
class Table:
    """A table of strings.

    The column indices in `text_columns` are left-aligned, and the others right-aligned. `shades` has the intensity of
    each cell's background in the page, from 0 to 1.
    """

    columns: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)
    shades: list[list[float]] = field(default_factory=list)

    def log(self) -> None:
        """Log the table as plain text at level INFO."""
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for index, column in enumerate(self.columns):
            header = Text(escape_unprintable(column))
            table.add_column(header, justify="left" if index in self.text_columns else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(escape_unprintable(cell)) for cell in row))
        logger.info(format_table(table))


@dataclass(frozen=True)
class Picture:
    """A plot or an image as a data URI. `legend` maps labels to colours, and is rendered in HTML so that it wraps."""

    caption: str
    uri: str
    legend: dict[str, str] = field(default_factory=dict)
    description: str = ""


@dataclass(frozen=True)
class Section:
    """A titled part of a report.

    `items` is a bullet list, `terms` a list of definitions and `command` a shell command that follows `text`. Each of
    `image_rows` is a heading with its images, which are thumbnails if `has_crops` is set. `legend` maps the labels that
    all pictures share to their colours.
    """

    title: str
    text: str = ""
    items: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    image_rows: list[tuple[str, list[Picture]]] = field(default_factory=list)
    terms: dict[str, str] = field(default_factory=dict)
    legend: dict[str, str] = field(default_factory=dict)
    command: str = ""
    has_crops: bool = False

    def log(self) -> None:
        """Log the text, command, tables and items at level INFO."""
        logger.info("\n%s: %s", self.title, escape_unprintable(self.text))
        if self.command:
            logger.info("  %s", self.command)
        for table in self.tables:
            table.log()
        for item in self.items:
            logger.info("%s", escape_unprintable(item))


def write_page(output_directory: Path, title: str, summary: str, sections: list[Section], drawn: bool) -> Path:
    """Write a self-contained report.html, without scripts or external resources.

    Args:
        output_directory: The directory of the file.
        title: The heading of the page.
        summary: The paragraph below the heading.
        sections: The content. Empty sections are omitted.
        drawn: Whether to mark the heading and each figure as "drawn data".

    Returns:
        The path of the file.
    """
    environment = Environment(
        loader=PackageLoader("yolonsa.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        # The exact type check excludes `Markup`, the output of macros.
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = [section for section in sections if section != Section(section.title)]
    html = environment.get_template("page.jinja").render(title=title, summary=summary, sections=sections, drawn=drawn)
    write_text(path := output_directory / "report.html", html)
    return path
