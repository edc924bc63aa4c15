import json
from dataclasses import asdict

import numpy as np
import pytest

from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation, Score
from yolonsa.evaluation.thresholds import OperatingPoint, compute_operating_point

NAMES = ["car", "bus", "van", "tram"]
BOX, OTHER_BOX = [0, 0, 0.4, 0.4], [0.5, 0.5, 1, 1]


def create_evaluation(rows):
    """Return one image, with one box and one detection, for each (class index, score, is true positive)."""
    records = [Record(f"{index}.jpg", np.float32([BOX]), np.int16([row[0]])) for index, row in enumerate(rows)]
    detections = [
        Detections(np.float32([BOX if is_true else OTHER_BOX]), np.int16([class_index]), np.float32([score]))
        for class_index, score, is_true in rows
    ]
    return Evaluation(NAMES, records, detections)


def test_operating_points_match_exhaustive_search():
    generator = np.random.default_rng(0)
    scores = generator.random(120).round(2)
    rows = [(index % 2, score / (1 + index % 2), generator.random() < score) for index, score in enumerate(scores)]
    score = create_evaluation(rows).score

    def compute_expected(class_index, conf):
        kept = [is_true for index, value, is_true in rows if index == class_index and value > conf]
        return np.array([sum(kept) / max(1, len(kept)), sum(kept) / 60, 2 * sum(kept) / (len(kept) + 60)]) * 100

    curves = np.array([[compute_expected(index, conf / 1000) for conf in range(1, 1000)] for index in (0, 1)])
    points = [row.operating_point for row in score.classes.values()]
    for index, point in enumerate(points):
        assert [point.precision, point.recall, point.f1] == pytest.approx(compute_expected(index, point.conf))
        assert point.f1 == pytest.approx(curves[index, :, 2].max())
    assert score.shared_operating_point.f1 == pytest.approx(curves[..., 2].mean(0).max())
    assert score.operating_point.conf is None
    assert score.operating_point.recall == pytest.approx((points[0].recall + points[1].recall) / 2)


def test_threshold_is_midway_between_scores_and_rare_classes_take_shared_threshold():
    rows = [(0, 0.8, True)] * 10 + [(0, 0.4, False)] + [(1, 0.6, True)] * 10 + [(1, 0.2, False), (2, 0.9, True)]
    score = create_evaluation(rows).score
    assert score.suggest_thresholds(NAMES) == {"car": 0.6, "bus": 0.4, "van": 0.5, "tram": 0.5}


def test_no_threshold_is_suggested_without_true_positive():
    assert create_evaluation([(0, 0.9, False)] * 12).score.suggest_thresholds(NAMES) == {}
    assert Evaluation(NAMES, [], []).score.suggest_thresholds(NAMES) == {}


def test_detection_in_ignore_region_does_not_lower_precision():
    record = Record("a.jpg", np.float32([BOX, OTHER_BOX]), np.int16([0, IGNORE]))
    detections = Detections(np.float32([OTHER_BOX, BOX]), np.int16([0, 0]), np.float32([0.9, 0.3]))
    matches = Evaluation(NAMES, [record], [detections]).matches[0]
    assert compute_operating_point(matches, 0.2) == OperatingPoint(0.2, 100, 100, 100)
    assert compute_operating_point(matches, 0.3) == OperatingPoint(0.3, 0, 0, 0)


def test_score_round_trips_and_opens_without_operating_points():
    score = create_evaluation([(0, 0.9, True)]).score
    values = json.loads(json.dumps(asdict(score)))
    assert Score.from_dict(values) == score
    del values["operating_point"], values["shared_operating_point"], values["classes"]["car"]["operating_point"]
    restored = Score.from_dict(values)
    assert restored.ap50 == 100 and restored.operating_point is None and restored.suggest_thresholds(NAMES) == {}
