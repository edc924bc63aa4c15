"""The sentences that state a run's result, for the terminal, the notes and the report."""

from yolonsa.evaluation.gains import Gain
from yolonsa.evaluation.scorer import Score

START_STAGE_NAME = "start"
MAX_LISTED_ITEMS = 20
MIN_BOOTSTRAP_IMAGES = 20  # a percentile interval from fewer images is too narrow
NO_LABELS_MESSAGE = "The gain on the target cannot be measured: it has no labelled val images."


def describe_weights(score: Score, keeps_start: bool) -> str:
    """Return the sentence that gives `score`, the target score of best.pt, which `keeps_start` as the initial model."""
    subject = "best.pt is the initial model, which" if keeps_start else "best.pt"
    return f"{subject} scores AP50 {score.ap50:.1f} on {score.images:,} target val images ({score.metric})."


def describe_gains(gains: list[Gain], final: Score, steps: dict[str, int], model: str, keeps_start: bool) -> list[str]:
    """Word each of `gains`.

    Args:
        gains: The result of `compute_gains`.
        final: The last stage's target score.
        steps: The step count by stage name, in order.
        model: The value of `model=`.
        keeps_start: Whether best.pt holds the initial model instead of the last stage.

    Returns:
        One line for each gain, and one for the classes that have no baseline. Paths start from the run directory.
    """
    lines = []
    for gain in gains:
        (before, after), is_start = gain.means, gain.baseline == START_STAGE_NAME
        change, is_complete = round(after, 1) - round(before, 1), len(gain.before) == len(final.classes)
        subject = "Target AP50" if is_complete else f"Target AP50 on {join_items(list(gain.before))}"
        origin = gain.baseline if is_start else f"stage {gain.baseline}, {steps[gain.baseline]:,} steps"
        outcome = f"a loss of {-change:.1f}" if change < 0 else f"a gain of {change:.1f}" if change else "no change"
        interval = f"95% interval {gain.interval.low:+.1f} to {gain.interval.high:+.1f}"
        if final.images < MIN_BOOTSTRAP_IMAGES:
            interval += f", unreliable with under {MIN_BOOTSTRAP_IMAGES} images"
        elif gain.interval.low <= 0 <= gain.interval.high:
            interval += ", not significant"
        line = f"{subject} went from {before:.1f} ({origin}) to {after:.1f}, {outcome} ({interval})."
        if keeps_start:
            line += f" best.pt therefore holds the initial model, and weights/{list(steps)[-1]}.pt the trained weights."
        elif change < 0:
            line += f" {model if is_start else f'weights/{gain.baseline}.pt'} scores higher than best.pt."
        if len(gain.before) > 1 and not is_complete:
            changes = [f"{name} {ap50:.1f} to {gain.after[name]:.1f}" for name, ap50 in gain.before.items()]
            line += f" By class: {join_items(changes)}."
        lines.append(line)
    remaining = [name for name in final.classes if not any(name in gain.before for gain in gains)]
    if lines and remaining:
        lines.append(f"There is no baseline for {join_items(remaining)}, which the initial model does not know.")
    return lines


def format_stage_caption(name: str, is_capitalised: bool = True) -> str:
    """Return the phrase for the model that stage `name` produced, such as "After adapt"."""
    caption = "at the start" if name == START_STAGE_NAME else f"after {name}"
    return caption[0].upper() + caption[1:] if is_capitalised else caption


def join_items(items: list[str], max_count: int = MAX_LISTED_ITEMS) -> str:
    """Join up to `max_count` of `items` with commas, and count the others."""
    extra_count = len(items) - max_count
    return ", ".join(items[:max_count]) + (f" and {extra_count} more" if extra_count > 0 else "")
