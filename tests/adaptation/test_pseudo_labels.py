import pytest
import torch

from yolonsa import boxes as boxes_module
from yolonsa.adaptation.pseudo_labels import (
    MAX_THRESHOLD,
    MIN_SCORE,
    MIN_THRESHOLD,
    DetectionLimits,
    PseudoLabelFilter,
    compute_class_thresholds,
    extract_detections,
    filter_pseudo_labels,
    fuse_boxes,
)
from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import IGNORE


def create_boxes(*rows):
    """Return 20 x 20 pixel boxes of one image, from (left, class, score) rows."""
    left, classes, scores = (torch.tensor([column]) for column in zip(*rows, strict=True))
    return Boxes(torch.stack([left, 0 * left, left + 20, 0 * left + 20], -1).float(), classes, scores)


def list_rows(boxes):
    rows = zip(
        *(column[boxes.objects].tolist() for column in (boxes.xyxy[..., 0], boxes.classes, boxes.scores)), strict=True
    )
    return [(round(left, 3), class_index, round(score, 3)) for left, class_index, score in rows]


def test_threshold_is_the_clamped_score_weighted_mean_of_its_class():
    middle = (MIN_THRESHOLD + MAX_THRESHOLD) / 2
    scores = torch.tensor([middle + 0.1, middle - 0.1, *[MIN_SCORE / 2] * 50, 0.99, 0.99, MIN_SCORE + 0.01])
    classes = torch.tensor([0] * 52 + [PADDING, 1, 2])
    weighted_mean = ((middle + 0.1) ** 2 + (middle - 0.1) ** 2) / (2 * middle)
    assert compute_class_thresholds(scores, classes, 4).tolist() == pytest.approx(
        [weighted_mean, MAX_THRESHOLD, MIN_THRESHOLD, MIN_THRESHOLD]
    )


def test_boxes_in_the_band_below_the_class_threshold_are_ignored():
    boxes = create_boxes(
        (0, 0, 0.45), (0, 0, 0.3), (0, 0, 0.15), (0, 1, 0.3), (0, 1, 0.15), (0, 1, 0.08), (0, PADDING, 0.9)
    )
    thresholds = torch.tensor([0.4, 0.2])
    labels = filter_pseudo_labels(boxes, thresholds, 0.5)
    assert labels.classes.tolist() == [[0, IGNORE, PADDING, 1, IGNORE, PADDING, PADDING]]
    assert (labels.scores == 1).all()
    assert not filter_pseudo_labels(boxes, thresholds, 1).ignored.any()


def test_thresholds_track_recent_scores_per_class():
    label_filter, low, high = PseudoLabelFilter(2, None, 0.5), MIN_THRESHOLD + 0.03, MAX_THRESHOLD - 0.03
    for scores in ([low, high], [high, low]):
        for _ in range(400):
            label_filter(create_boxes((0, 0, scores[0]), (30, 1, scores[1]), (60, 1, scores[1])))
        assert label_filter.compute_thresholds().tolist() == pytest.approx(scores, abs=0.01)
        assert label_filter.estimate_object_counts() == pytest.approx([scores[0], 2 * scores[1]], abs=0.01)
    assert label_filter(create_boxes((0, 0, 0.8 * high), (30, 1, 0.8 * high))).classes.tolist() == [[IGNORE, 1]]


def test_fixed_threshold_does_not_adapt():
    label_filter = PseudoLabelFilter(1, 0.65, 1)
    assert label_filter(create_boxes((0, 0, 0.7), (30, 0, 0.6))).classes.tolist() == [[0, PADDING]]
    assert not label_filter.is_warmed_up()


def test_extract_detections_keeps_one_box_per_object():
    rows = [(10, 0.9, 0.6), (12, 0.0, 0.8), (22, 0.0, 0.5), (70, MIN_SCORE / 2, 0.0), (100, 0.3, 0.0)]
    candidates = torch.tensor([[[x, 10, 20, 20, *scores] for x, *scores in rows]]).mT
    assert list_rows(extract_detections(candidates)) == [(0, 0, 0.9), (12, 1, 0.5), (90, 0, 0.3)]


def test_fuse_boxes_merges_matches_and_halves_unmatched_scores():
    first = create_boxes((0, 0, 0.9), (40, 0, 0.8), (80, 1, 0.5), (120, PADDING, 0.9))
    second = create_boxes((4, 0, 0.3), (40, 1, 0.6), (120, 0, 0.4), (80, PADDING, 0.9))
    expected = [(1, 0, 0.6), (40, 0, 0.4), (40, 1, 0.3), (80, 1, 0.25), (120, 0, 0.2)]
    assert list_rows(fuse_boxes(first, second)) == list_rows(fuse_boxes(second, first)) == expected


def test_fuse_boxes_accepts_empty_detections():
    empty = Boxes(torch.zeros(1, 1, 4), torch.tensor([[PADDING]]), torch.ones(1, 1))
    assert (
        list_rows(fuse_boxes(create_boxes((0, 0, 0.8)), empty))
        == list_rows(fuse_boxes(empty, create_boxes((0, 0, 0.8))))
        == [(0, 0, 0.4)]
    )
    assert list_rows(fuse_boxes(empty, empty)) == []


def test_soft_labels_are_weighted_by_score_relative_to_the_class_threshold():
    boxes = create_boxes((0, 0, 0.9), (1, 0, 0.3), (2, 0, 0.15), (3, 1, 0.15), (4, PADDING, 0.9))
    labels = filter_pseudo_labels(boxes, torch.tensor([0.4, 0.2]), 0.5, soft=True)
    assert list_rows(labels) == [(0, 0, 1), (1, 0, 0.5), (3, 1, 0.5)]
    assert not labels.ignored.any()


@pytest.mark.parametrize("object_count", [60, 288])
def test_every_object_of_a_crowded_image_is_detected(object_count, monkeypatch):
    monkeypatch.setattr(boxes_module, "CPU_CHUNK_BYTES", 2**18)
    x = (30.0 * torch.arange(object_count)).repeat_interleave(10) + torch.rand(10 * object_count)
    candidates = torch.stack([x, 0 * x, 0 * x + 20, 0 * x + 20, torch.linspace(0.9, 0.6, len(x))])[None]
    detections = extract_detections(candidates)
    assert detections.objects.sum() == fuse_boxes(detections, detections).objects.sum() == object_count
    assert extract_detections(candidates, DetectionLimits.from_object_count(object_count)).objects.sum() == object_count
    assert extract_detections(candidates, DetectionLimits.from_object_count(object_count, 40)).objects.sum() == 40
