"""Seaborn plots as SVG, without pyplot state. Text is not converted to paths, so the browser's fonts render it."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO

import matplotlib
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from yolonsa.escaping import escape_unprintable
from yolonsa.reporting.page import Picture, encode_data_uri

STYLE = {
    **sns.axes_style("whitegrid"),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8ebef",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,
}
MAX_LABEL_LENGTH = 38


@contextmanager
def _open_axes(svg: BytesIO, height: float = 3.0) -> Iterator[Axes]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(4.6, height), layout="tight")
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def create_palette(series: Iterable[str]) -> dict[str, str]:
    """Return a hex colour for each distinct label in `series`."""
    labels = list(dict.fromkeys(series))
    return dict(
        zip(labels, sns.color_palette("deep" if len(labels) <= 10 else "husl", len(labels)).as_hex(), strict=True)
    )


def _build_picture(caption: str, svg: BytesIO, colours: dict[str, str], series: pd.Series) -> Picture:
    plotted = set(series) - {""}
    legend = {label: colour for label, colour in colours.items() if label in plotted}
    return Picture(caption, encode_data_uri("svg+xml", svg.getvalue()), legend)


def _set_row_labels(axes: Axes, labels: list[str]) -> None:
    half_length = MAX_LABEL_LENGTH // 2
    truncated_labels = [
        label if len(label) <= MAX_LABEL_LENGTH else f"{label[:half_length]}…{label[-half_length:]}" for label in labels
    ]
    axes.set_yticks(range(len(labels)), [escape_unprintable(label) for label in truncated_labels])
    axes.set(ylabel=None, ylim=(len(labels) - 0.5, -0.5))


def plot_lines(
    caption: str,
    frame: pd.DataFrame,
    *,
    log_axes: str = "",
    show_markers: bool = False,
    y_max: float | None = None,
    colours: dict[str, str] | None = None,
) -> Picture:
    """Plot one line for each series.

    Args:
        caption: The title of the figure.
        frame: The columns are series, x and y. Several y at one x are drawn as their mean and range.
        log_axes: The logarithmic axes: "", "x", "y" or "xy".
        show_markers: Whether each x has a marker and a tick.
        y_max: The upper limit of a linear y axis. The default fits the data.
        colours: The colour of each series. The default is a new palette.

    Returns:
        The SVG and its legend.
    """
    series, x, y = frame.columns
    colours = colours or create_palette(frame[series])
    with _open_axes(svg := BytesIO()) as axes:
        has_repeats = frame.duplicated([series, x]).any()
        aggregation = {"errorbar": ("pi", 100)} if has_repeats else {"estimator": None}
        marker = "o" if show_markers or frame[series].value_counts().min() < 3 else None
        sns.lineplot(frame, x=x, y=y, hue=series, palette=colours, marker=marker, legend=False, ax=axes, **aggregation)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        for name in log_axes:
            axes.set(**{f"{name}scale": "log"})
            axis = getattr(axes, f"{name}axis")
            low, high = axis.get_view_interval()
            log_locator = LogLocator(subs=(1,) if high > 1000 * low else (1, 2, 5))
            axis.set_major_locator(log_locator if high > 10 * low else MaxNLocator(5))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_locator(NullLocator())
        if show_markers:
            axes.set_xticks(frame[x].unique())
        if "y" not in log_axes:
            y_max = y_max or 1.06 * frame[y].max() or 1
            axes.set_ylim(-0.015 * y_max, y_max)  # the margin keeps a line at y=0 visible
    return _build_picture(caption, svg, colours, frame[series])


def plot_bars(caption: str, frame: pd.DataFrame) -> Picture:
    """Plot horizontal bars from the columns series, row and length. Repeated bars show their mean and range."""
    series, row, length = frame.columns
    colours, rows = create_palette(frame[series]), list(frame[row].unique())
    indexed_frame = frame.assign(**{row: frame[row].map(rows.index)})
    with _open_axes(svg := BytesIO(), max(2.0, 0.8 + len(rows) * (0.1 + 0.12 * len(colours)))) as axes:
        sns.barplot(
            indexed_frame,
            x=length,
            y=row,
            hue=series,
            orient="h",
            palette=colours,
            saturation=1,
            errorbar=("pi", 100),
            err_kws={"linewidth": 1},
            legend=False,
            ax=axes,
        )
        _set_row_labels(axes, rows)
        axes.set_xlim(left=0)
    return _build_picture(caption, svg, colours, frame[series])


def plot_intervals(caption: str, frame: pd.DataFrame, colours: dict[str, str]) -> Picture:
    """Plot horizontal intervals from the columns series, row, estimate, low and high, with a line at zero."""
    series, row, estimate, low, high = frame.columns
    with _open_axes(svg := BytesIO(), max(2.0, 0.8 + 0.3 * len(frame))) as axes:
        positions = range(len(frame))
        axes.axvline(0, color="#4c5866", linewidth=1)
        axes.hlines(positions, frame[low], frame[high], colors=list(frame[series].map(colours)), linewidth=2.5)
        sns.scatterplot(
            frame, x=estimate, y=positions, hue=series, palette=colours, s=60, legend=False, zorder=3, ax=axes
        )
        _set_row_labels(axes, list(frame[row]))
    return _build_picture(caption, svg, colours, frame[series])
