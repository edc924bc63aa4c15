import numpy as np
import pytest

from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record
from yolonsa.evaluation.error_analysis import Outcome, analyse_errors, count_boxes_by_size, measure_box_ratios
from yolonsa.evaluation.gains import compute_gains
from yolonsa.evaluation.intervals import compute_weighted_ap50, forecast_ap50_margin
from yolonsa.evaluation.label_free import compute_agreement
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.error_sections import build_confusion_section
from yolonsa.reporting.render_advice import build_advice_section, describe_box_conventions

NAMES = ["car", "bus"]
THRESHOLDS = np.full(2, 0.25, np.float32)


def create_boxes(rows):
    """Convert rows of left, top, side, class and optionally score."""
    rows = np.array(rows, np.float32)
    return np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:3]]), rows[:, 3].astype(np.int16), *rows[:, 4:].T


def create_random_evaluation(seed, image_count=100, recall=0.6):
    """Up to 4 objects a class in each image, each detected with probability `recall`, and 2 false positives."""
    generator, records, detections = np.random.default_rng(seed), [], []
    for index in range(image_count):
        rows = [[0.1 * column, 0.2 * row, 0.08, row] for row in (0, 1) for column in range((index + row) % 5)]
        records.append(Record(f"{index}.jpg", *create_boxes(rows)))
        rows = [[*row, generator.uniform(0.3, 1)] for row in rows if generator.random() < recall]
        rows += [
            [generator.uniform(0, 0.2), generator.choice([0, 0.2, 0.8]), 0.08, row, generator.uniform(0, 0.6)]
            for row in (0, 1)
        ]
        detections.append(Detections(*create_boxes(rows)))
    return Evaluation(NAMES, records, detections)


@pytest.fixture
def analysis():
    truth = [[0, 0, 0.2, 0], [0.3, 0, 0.2, 0], [0.6, 0, 0.2, 1], [0, 0.5, 0.02, 0], [0.5, 0.5, 0.4, IGNORE]]
    detections = [
        [0, 0, 0.2, 0, 0.9],
        [0.01, 0, 0.2, 0, 0.8],
        [0.3, 0, 0.2, 1, 0.7],
        [0.6, 0, 0.1, 1, 0.6],
        [0.2, 0.8, 0.1, 0, 0.5],
        [0.6, 0.6, 0.1, 0, 0.5],  # in the ignore region
        [0, 0.5, 0.02, 0, 0.2],  # below the threshold
    ]
    evaluation = Evaluation(NAMES, [Record("a.jpg", *create_boxes(truth))], [Detections(*create_boxes(detections))])
    return analyse_errors(evaluation, THRESHOLDS)


def test_each_error_type_is_assigned(analysis):
    objects, detections = (
        [Outcome(value).label for value in frame["outcome"]] for frame in (analysis.objects, analysis.detections)
    )
    assert objects == ["correct", "wrong class", "poor box", "missed"]
    assert detections == ["correct", "duplicate", "wrong class", "poor box", "background"]
    assert analysis.objects["size"].tolist() == [2, 2, 2, 0]
    assert analysis.compute_confusion_matrix().tolist() == [[1, 1, 1], [0, 0, 1], [2, 1, 0]]


def test_counts_equal_the_scorers_precision_and_recall():
    evaluation = create_random_evaluation(0)
    points = [row.operating_point for row in evaluation.score.classes.values()]
    matrix = analyse_errors(evaluation, np.float32([point.conf for point in points])).compute_confusion_matrix()
    for index, point in enumerate(points):
        assert 100 * matrix[index, index] / matrix[index].sum() == pytest.approx(point.recall)
        assert 100 * matrix[index, index] / matrix[:, index].sum() == pytest.approx(point.precision)


def test_confusion_matrix_merges_the_least_frequent_classes(analysis, monkeypatch):
    monkeypatch.setattr("yolonsa.reporting.error_sections.MAX_MATRIX_CLASSES", 1)
    assert [row[0] for row in build_confusion_section(analysis).tables[0].rows] == [
        "car",
        "(other classes)",
        "(unmatched)",
    ]


@pytest.mark.parametrize(
    ("source_side", "expected"),
    [(0.3, "33% of the class in the target and 0% in the source: render more of it, further"), (0.02, "appearance")],
)
def test_advice_on_misses_depends_on_the_sources_sizes(analysis, source_side, expected):
    source_counts = count_boxes_by_size([Record("b.jpg", *create_boxes([[0, 0, source_side, 0]]))], NAMES)
    items = build_advice_section(analysis, ["a.jpg"], source_counts, []).items
    (advice,) = [item for item in items if item.startswith("Missed car, small: 1 of 1 (20% of the errors).")]
    assert expected in advice
    assert (
        any(item.startswith("Wrong class: 1 (20% of the errors). The commonest: car as bus (1).") for item in items)
        and "a.jpg is not readable." in items
    )


def test_box_convention_is_reported_only_for_the_class_that_differs():
    records = [Record(f"{index}.jpg", *create_boxes([[0, 0, 0.24, 0], [0.5, 0.5, 0.21, 1]])) for index in range(20)]
    detections = [Detections(*create_boxes([[0.02, 0.02, 0.2, 0, 0.9], [0.5, 0.5, 0.2, 1, 0.9]]))] * 20
    evaluation = Evaluation(NAMES, records, detections)
    (line,) = describe_box_conventions("source", evaluation, evaluation.score)
    assert "stage source: car 1.20 x 1.20." in line
    assert not measure_box_ratios(Evaluation(NAMES, records[1:], detections[1:]), THRESHOLDS)


def test_gain_uses_each_classs_first_baseline_and_the_common_images():
    start, source, final = (create_random_evaluation(0, 40, recall) for recall in (0.9, 0.2, 0.9))
    records = [record.filter_by_mask(record.classes == 0) for record in start.records]
    car, bus = compute_gains({"start": Evaluation(NAMES, records[1:], start.detections[1:]), "source": source}, final)
    assert (car.baseline, list(car.before), car.interval.low, car.interval.high) == ("start", ["car"], 0, 0)
    assert (bus.baseline, bus.before) == ("source", {"bus": source.score.classes["bus"].ap50})
    assert 0 < bus.interval.low < bus.means[1] - bus.means[0] == pytest.approx(bus.interval.mean)


@pytest.mark.parametrize("image_count", [50, 200])
def test_forecast_margin_is_close_to_the_bootstraps(image_count):
    evaluation = create_random_evaluation(1, image_count)
    weights = np.random.default_rng(0).multinomial(image_count, np.full(image_count, 1 / image_count), 400)
    actual = np.ptp(np.percentile(compute_weighted_ap50(evaluation, weights), [2.5, 97.5])) / 2
    counts = np.array([np.bincount(record.classes, minlength=3) for record in evaluation.records[:20]])
    assert forecast_ap50_margin(counts, image_count) == pytest.approx(actual, rel=0.2)
    assert forecast_ap50_margin(0 * counts, image_count) is None


def test_agreement_is_symmetric_and_limited_to_shared_classes():
    first, second = (
        Evaluation(NAMES, [Record.create_unlabelled("a.jpg")], [Detections(*create_boxes(rows))])
        for rows in ([[0, 0, 0.2, 0, 0.9]], [[0, 0, 0.2, 0, 0.3], [0.5, 0, 0.2, 0, 0.9], [0, 0, 0.2, 1, 0.9]])
    )
    expected = pytest.approx({"car": 200 / 3, "bus": 0})
    assert compute_agreement(first, second, {0, 1}) == expected == compute_agreement(second, first, {0, 1})
    assert list(compute_agreement(first, second, {0})) == ["car"]
