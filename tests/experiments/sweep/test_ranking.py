import csv
import re
from html import unescape
from math import hypot
from statistics import stdev
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from yolonsa.datasets.records import Record
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.experiments.sweep.grid import SweepDefinition, assign_controls
from yolonsa.experiments.sweep.ranking import TrialResult, rank_settings
from yolonsa.experiments.sweep.report import log_ranking, write_sweep_report

IMAGE_COUNT = 100
BOX, CLASS = np.array([[0.2, 0.2, 0.6, 0.6]], np.float32), np.zeros(1, np.int16)


def create_ranked_results(tmp_path, hit_counts, shifted_labels=(), **keys):
    """`hit_counts` gives, per setting and seed, the number of images whose box is detected. None is a failed trial."""
    for index in range(IMAGE_COUNT):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.zeros((8, 8, 3), np.uint8))
    seed_count = len(next(iter(hit_counts.values())))
    trials = (
        SweepDefinition([{}])
        .apply_overrides((keys or {"scheme": list(hit_counts)}) | {"seed": range(seed_count)}, None)
        .list_trials()
    )
    results = []
    for trial_index, trial in enumerate(trials):
        run_directory, hit_count = tmp_path / "runs" / str(trial_index), hit_counts[trial.label][trial.config.seed]
        if hit_count is None:
            results.append(TrialResult(trial, run_directory, None, "=out of memory"))
            continue
        box = BOX + 0.01 * (trial.label in shifted_labels)
        records = [Record(str(tmp_path / f"{index}.png"), box, CLASS) for index in range(IMAGE_COUNT)]
        hit = Detections(BOX, CLASS, np.full(1, 0.9, np.float32))
        detections = [hit.filter_by_mask(np.array([index < hit_count])) for index in range(IMAGE_COUNT)]
        evaluation = Evaluation(["=cmd()"], records, detections, "voc")
        evaluation.save(run_directory / "evaluations" / "real.npz")
        (run_directory / "results.csv").write_text(
            f"stage,step,loss/box,loss/cls\nreal,1,3,1\nreal,2,{100 / hit_count},1\n"
        )
        stage = SimpleNamespace(name="real", source=None, target=evaluation.score)
        results.append(
            TrialResult(
                trial, run_directory, SimpleNamespace(stages=[stage], drawn=True, seconds=3.0, notes=["Too few."])
            )
        )
    return results, rank_settings(results, assign_controls(trials, None))


def test_significance_accounts_for_image_and_seed_variance(tmp_path):
    hit_counts = {
        "base": [40, 41, 42],
        "steady": [70, 72, 71],
        "noisy": [95, 45, 46],
        "near": [41, 42, 43],
        "bad": [9, 9, 9],
    }
    _, ranking = create_ranked_results(tmp_path, hit_counts)
    assert [(entry.label, entry.verdict) for entry in ranking] == [
        ("steady", "better"),
        ("noisy", "cannot be told apart"),
        ("near", "cannot be told apart"),
        ("base", "control"),
        ("bad", "worse"),
    ]
    assert (ranking[0].ap50, ranking[0].spread, ranking[0].difference.images.mean) == pytest.approx((71, 1, 30))
    noisy = ranking[1].difference
    assert noisy.images.low > 0
    margin = hypot(21 - noisy.images.low, 4.30265273 * stdev([55, 4, 4]) / 3**0.5)
    assert noisy.overall.low == pytest.approx(21 - margin)


def test_t_quantile_is_exact_for_many_seeds(tmp_path):
    gains = [10, 20] * 7
    _, ranking = create_ranked_results(tmp_path, {"base": [40] * len(gains), "new": [40 + gain for gain in gains]})
    difference = ranking[0].difference
    margin = hypot(15 - difference.images.low, 2.16036866 * stdev(gains) / len(gains) ** 0.5)
    assert difference.overall.low == pytest.approx(15 - margin)


def test_one_seed_is_never_called_better_and_other_labels_are_not_compared(tmp_path):
    _, ranking = create_ranked_results(tmp_path, {"base": [40], "new": [90], "other": [80]}, shifted_labels=["other"])
    assert ranking[0].verdict == "higher, in one seed only" and ranking[0].spread is None
    assert ranking[1].verdict.startswith("not comparable") and ranking[1].difference is None


def test_failed_trials_are_excluded_and_user_text_is_escaped(tmp_path, caplog):
    hit_counts = {"base": [10, 40, 42], "@new": [None, 70, 72], "<i>dead": [None, None, None]}
    results, ranking = create_ranked_results(tmp_path, hit_counts)
    assert ranking[0].difference.images.mean == pytest.approx(30)
    assert (ranking[2].label, ranking[2].verdict) == ("<i>dead", "failed")
    write_sweep_report(tmp_path, results, ranking)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert (rows[3]["scheme"], rows[3]["ap50"], rows[3]["error"]) == ("'@new", "", "'=out of memory")
    assert (rows[4]["seed"], rows[4]["ap50"], rows[4]["ap50/=cmd()"]) == ("1", "70.0", "70.0")
    best = next(csv.DictReader((tmp_path / "ranking.csv").read_text().splitlines()))
    assert (best["control"], best["difference"], best["verdict"]) == ("base", "30.0", "better")
    summary = "@new has the highest target AP50, 71.0 (VOC all-point AP). Against base: better. 4 of 9 trials failed."
    with caplog.at_level("INFO", "yolonsa"):
        log_ranking(results, ranking)
    output = caplog.text
    assert f"On drawn data: {summary}" in output and output.count("Too few.") == 1
    html = (tmp_path / "report.html").read_text("utf-8")
    assert summary in unescape(html) and "<i>dead" not in html


def test_sample_sizes_are_plotted_and_a_leading_control_names_its_ties(tmp_path):
    hit_counts = {
        "a samples=50": [30, 33],
        "a samples=500": [70, 74],
        "b samples=50": [50, 53],
        "b samples=500": [71, 70],
    }
    write_sweep_report(tmp_path, *create_ranked_results(tmp_path, hit_counts, scheme="a,b", samples="50,500"))
    html = unescape((tmp_path / "report.html").read_text("utf-8"))
    assert "It cannot be told apart from b samples=500." in html
    plot = re.search("<figcaption>AP50 against samples.*?</figure>", html, re.DOTALL)[0]
    assert re.findall("</i>(.*)</li>", plot) == ["a", "b"]
