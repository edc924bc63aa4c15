"""Ranking of settings by target AP50, with confidence intervals for their differences from the control."""

from dataclasses import dataclass
from functools import cache
from math import hypot, sqrt
from pathlib import Path
from statistics import fmean, stdev

from scipy.special import stdtrit

from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.evaluation.intervals import Interval, compute_paired_difference
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.experiments.sweep.grid import Trial

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
NO_SIGNIFICANT_DIFFERENCE = "cannot be told apart"


@dataclass(frozen=True)
class TrialResult:
    """A trial and its run directory, `folder`. If the trial failed, `run` is None and `error` is the cause."""

    trial: Trial
    folder: Path
    run: TrainResult | None
    error: str | None = None

    def get_score(self, domain: str) -> Score | None:
        """Return the last stage's score on `domain`, "source" or "target", if there is one."""
        return getattr(self.run.stages[-1], domain) if self.run else None


@dataclass(frozen=True)
class Difference:
    """AP50 minus the control's, over the seeds that both have.

    `images` is the 95% paired bootstrap interval over val images. `overall` adds the variance over seeds.
    """

    control: str
    images: Interval
    overall: Interval | None  # None with one seed

    @property
    def widest_interval(self) -> Interval:
        """The interval that decides the verdict."""
        return self.overall or self.images

    @property
    def verdict(self) -> str:
        """The conclusion, as written to ranking.csv."""
        if self.widest_interval.low <= 0 <= self.widest_interval.high:
            return NO_SIGNIFICANT_DIFFERENCE
        if self.overall:
            return "better" if self.overall.low > 0 else "worse"
        return f"{'higher' if self.images.low > 0 else 'lower'}, in one seed only"


@dataclass(frozen=True)
class RankingEntry:
    """Mean scores of one setting over its finished seeds. `spread` is the standard deviation of target AP50."""

    label: str
    seeds: int
    ap50: float | None
    spread: float | None
    ap50_95: float | None
    source_ap50: float | None
    difference: Difference | None
    verdict: str


def group_by_setting(trial_results: list[TrialResult]) -> dict[str, dict[int, TrialResult]]:
    """Return the finished trials by setting label and seed."""
    settings: dict[str, dict[int, TrialResult]] = {result.trial.label: {} for result in trial_results}
    for result in trial_results:
        if result.run:
            settings[result.trial.label][result.trial.config.seed] = result
    return settings


def load_target_evaluation(result: TrialResult) -> Evaluation:
    """Load the detections of a finished trial's last stage on the target val images."""
    assert result.run
    return Evaluation.load(result.folder / "evaluations" / f"{result.run.stages[-1].name}.npz")


def rank_settings(trial_results: list[TrialResult], controls: dict[str, str]) -> list[RankingEntry]:
    """Rank the settings by mean target AP50. Source scores are not used, since they do not predict it.

    Args:
        trial_results: The result of every trial.
        controls: The label of each setting's control, from `assign_controls`.

    Returns:
        One entry per setting, best first. Settings without a target score come last, in their listed order.
    """
    settings = group_by_setting(trial_results)
    scored_seeds = {
        label: [seed for seed in seeds if seeds[seed].get_score("target")] for label, seeds in settings.items()
    }

    @cache
    def load_control_evaluation(label: str, seed: int) -> Evaluation:
        return load_target_evaluation(settings[label][seed])

    def compare_with_control(label: str) -> tuple[Difference | None, str]:
        if not scored_seeds[label]:
            return None, "no target labels" if settings[label] else "failed"
        if label not in controls:
            return None, "control" if controls else "nothing to compare"
        control = controls[label]
        if not (seeds := [seed for seed in scored_seeds[label] if seed in scored_seeds[control]]):
            return None, "its control has no score"
        evaluations = [load_target_evaluation(settings[label][seed]) for seed in seeds]
        control_evaluations = [load_control_evaluation(control, seed) for seed in seeds]
        if len({_get_benchmark_identity(evaluation) for evaluation in evaluations + control_evaluations}) > 1:
            return None, "not comparable: other val images, labels or metric"
        difference = _compute_difference(control, evaluations, control_evaluations)
        return difference, difference.verdict

    entries = []
    for label, seeds in settings.items():
        target = [score for result in seeds.values() if (score := result.get_score("target"))]
        source = [score.ap50 for result in seeds.values() if (score := result.get_score("source"))]
        ap50 = [score.ap50 for score in target]
        standard_deviation = stdev(ap50) if len(ap50) > 1 else None
        means = _compute_mean([score.ap50_95 for score in target]), _compute_mean(source)
        entries.append(
            RankingEntry(
                label, len(seeds), _compute_mean(ap50), standard_deviation, *means, *compare_with_control(label)
            )
        )
    return sorted(entries, key=lambda entry: 1 if entry.ap50 is None else -entry.ap50)


def _compute_mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _get_benchmark_identity(evaluation: Evaluation) -> tuple[object, ...]:
    ground_truth = frozenset((row.image, row.boxes.tobytes(), row.classes.tobytes()) for row in evaluation.records)
    return evaluation.metric, tuple(evaluation.names), ground_truth


def _compute_difference(
    control: str, evaluations: list[Evaluation], control_evaluations: list[Evaluation]
) -> Difference:
    images = compute_paired_difference(evaluations, control_evaluations)
    seed_differences = [a.score.ap50 - b.score.ap50 for a, b in zip(evaluations, control_evaluations, strict=True)]
    if len(seed_differences) == 1:
        return Difference(control, images, None)
    # Image sampling error and seed variance are independent, so their margins add in quadrature.
    t_quantile = float(stdtrit(len(seed_differences) - 1, UPPER_QUANTILE))
    margin = t_quantile * stdev(seed_differences) / sqrt(len(seed_differences))
    low = images.mean - hypot(images.mean - images.low, margin)
    high = images.mean + hypot(images.high - images.mean, margin)
    return Difference(control, images, Interval(images.mean, low, high))
