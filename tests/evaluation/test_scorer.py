import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolonsa.constants import IGNORE
from yolonsa.datasets.records import Record
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.intervals import compute_paired_difference, compute_weighted_ap50
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation, Score

NAMES = ["car", "café", "unused"]
A, B, DISJOINT = [0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.9, 0.9], [0.0, 0.7, 0.1, 0.8]


def create_record(boxes, classes, image="a.jpg"):
    return Record(image, np.array(boxes, np.float32).reshape(-1, 4), np.array(classes, np.int16))


def create_detections(boxes, classes, scores):
    truth = create_record(boxes, classes)
    return Detections(truth.boxes, truth.classes, np.array(scores, np.float32))


def create_noisy_evaluation(seed, metric="coco", jitter=0.02, images=40):
    """Return the same ground truth for every seed, with jittered, duplicate and spurious detections."""
    truth_generator, noise_generator = np.random.default_rng(0), np.random.default_rng(seed)
    records, detections = [], []
    for image in range(images):
        corners = truth_generator.uniform(0, 0.6, (truth_generator.integers(0, 6), 2))
        boxes = np.hstack([corners, corners + truth_generator.uniform(0.2, 0.4, corners.shape)])
        records.append(create_record(boxes, truth_generator.integers(-1, 2, len(boxes)), f"{image}.jpg"))
        predicted_boxes = np.vstack([boxes, boxes, [DISJOINT]])
        predicted_boxes += noise_generator.uniform(-2 * jitter, 2 * jitter, predicted_boxes.shape)
        detections.append(
            create_detections(
                predicted_boxes,
                noise_generator.integers(0, 2, len(predicted_boxes)),
                noise_generator.random(len(predicted_boxes)),
            )
        )
    return Evaluation(NAMES, records, detections, metric)


@pytest.mark.parametrize("metric", ["coco", "voc"])
def test_perfect_detections_score_100_and_no_detections_score_0(metric):
    records = [create_record([A, B], [0, 1]), create_record([], [])]
    perfect = Evaluation(
        NAMES, records, [create_detections([A, B], [0, 1], [0.9, 0.8]), create_detections([], [], [])], metric
    ).score
    assert (perfect.ap50, perfect.ap50_95, perfect.images) == (100, 100, 2)
    assert list(perfect.classes) == ["car", "café"]
    assert metric.upper() in perfect.metric
    empty = Evaluation(NAMES, records, [create_detections([], [], [])] * 2, metric).score
    assert (empty.ap50, empty.classes["car"].best_f1, empty.classes["car"].precision) == (0, 0, [0] * 101)


@pytest.mark.parametrize("metric", ["coco", "voc"])
def test_ignore_region_applies_to_every_class(metric):
    inside = [0.6, 0.6, 0.7, 0.7]
    detections = [create_detections([inside, inside, A, A], [0, 1, 0, 1], [0.9, 0.9, 0.5, 0.5])]
    assert Evaluation(NAMES, [create_record([B, A, A], [IGNORE, 0, 1])], detections, metric).score.ap50 == 100
    assert Evaluation(NAMES, [create_record([A, A], [0, 1])], detections, metric).score.ap50 == 50


def test_metrics_and_threshold_match_manual_calculation():
    arguments = (
        NAMES,
        [create_record([A, B], [0, 0])],
        [create_detections([A, DISJOINT, B, B], [0] * 4, [0.9, 0.8, 0.75, 0.6])],
    )
    assert Evaluation(*arguments, "voc").score.ap50 == pytest.approx(50 + 50 * 2 / 3)
    car = Evaluation(*arguments, "coco").score.classes["car"]
    assert car.ap50 == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)
    assert (car.boxes, car.best_f1, car.threshold) == (2, 80, 0.75)


def test_threshold_does_not_split_tied_scores():
    detections = [create_detections([A, DISJOINT, DISJOINT], [0] * 3, [0.5] * 3)]
    assert Evaluation(NAMES, [create_record([A], [0])], detections).score.classes["car"].best_f1 == 50


def test_voc_matches_only_the_highest_iou_box():
    arguments = (
        NAMES,
        [create_record([A, [0.12, 0.1, 0.32, 0.3]], [0, 0])],
        [create_detections([A, A], [0, 0], [0.9, 0.8])],
    )
    assert (Evaluation(*arguments, "coco").score.ap50, Evaluation(*arguments, "voc").score.ap50) == (100, 50)


def test_1000_boxes_in_one_image_are_matched():
    boxes = [[step / 1000, 0, (step + 1) / 1000, 1] for step in range(1000)]
    assert (
        Evaluation(
            NAMES, [create_record(boxes, [0] * 1000)], [create_detections(boxes, [0] * 1000, [0.5] * 1000)]
        ).score.ap50
        == 100
    )


def evaluate_with_pycocotools(evaluation, size):
    """Return pycocotools' precision array (thresholds, recalls, classes) on the boxes scaled to `size`."""

    def create_coco(images):
        annotations = []
        for image_id, image in enumerate(images):
            for row, (box, class_index) in enumerate(zip(image.boxes.astype(float), image.classes, strict=True)):
                xywh = (np.append(box[:2], box[2:] - box[:2]) * np.tile(size, 2)).tolist()
                annotation = {"image_id": image_id, "bbox": xywh, "area": 99, "iscrowd": int(class_index == IGNORE)}
                if isinstance(image, Detections):
                    annotation["score"] = float(image.scores[row])
                if class_index == IGNORE and image.region_classes is not None:
                    class_index = image.region_classes[row]
                for category in [0, 1] if class_index == IGNORE else [int(class_index)]:
                    annotations.append(annotation | {"category_id": category, "id": len(annotations) + 1})
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in range(len(images))],
            "categories": [{"id": 0}, {"id": 1}],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco

    reference = COCOeval(create_coco(evaluation.records), create_coco(evaluation.detections), "bbox")
    reference.params.areaRng, reference.params.maxDets = reference.params.areaRng[:1], [1000]
    reference.evaluate()
    reference.accumulate()
    return 100 * reference.eval["precision"][..., 0, 0]


def create_tied_evaluation(seed):
    """Return crowded boxes on a coarse grid, so that IoUs and scores tie and some detections have zero area."""
    generator = np.random.default_rng(seed)

    def sample_boxes(count, min_size):
        corners = generator.integers(0, 4, (count, 2))
        return np.hstack([corners, corners + generator.integers(min_size, 9, (count, 2))]) / 16

    records = [create_record(sample_boxes(count, 3), generator.integers(-1, 2, count)) for count in (0, 3, 30, 60, 9)]
    detections = [
        create_detections(sample_boxes(count, 0), generator.integers(0, 2, count), generator.integers(1, 9, count) / 8)
        for count in (4, 20, 250, 250, 0)
    ]
    return Evaluation(NAMES, records, detections)


def create_crowd_evaluation(seed):
    """Return `create_tied_evaluation` with regions that cover one class or both."""
    evaluation, generator = create_tied_evaluation(seed), np.random.default_rng(seed)
    records = [
        replace(record, region_classes=generator.choice([IGNORE, 0, 0, 0, 1], len(record.classes)).astype(np.int16))
        for record in evaluation.records
    ]
    return replace(evaluation, records=records)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("create_evaluation", "size"),
    [
        (create_noisy_evaluation, (640, 380)),
        (create_tied_evaluation, (512, 256)),
        (create_crowd_evaluation, (512, 256)),
    ],
)
def test_coco_metric_matches_pycocotools(create_evaluation, size, seed):
    evaluation = create_evaluation(seed)
    expected = evaluate_with_pycocotools(evaluation, size)
    assert 10 < evaluation.score.ap50 < 90
    for class_index, actual in enumerate(evaluation.score.classes.values()):
        assert actual.ap50 == pytest.approx(expected[0, :, class_index].mean())
        assert actual.ap50_95 == pytest.approx(expected[..., class_index].mean())
        assert actual.precision == pytest.approx(expected[0, :, class_index], abs=0.0051)


def test_crowd_region_covers_only_its_class_also_after_loading(tmp_path):
    inside = [0.6, 0.6, 0.7, 0.7]
    record = replace(create_record([B, A, A], [IGNORE, 0, 1]), region_classes=np.array([0, IGNORE, IGNORE], np.int16))
    detections = create_detections([inside, inside, A, A], [0, 1, 0, 1], [0.9, 0.9, 0.5, 0.5])
    evaluation = Evaluation(NAMES, [record], [detections])
    evaluation.save(tmp_path / "stage.npz")
    for score in (evaluation.score, Evaluation.load(tmp_path / "stage.npz").score):
        assert {name: row.ap50 for name, row in score.classes.items()} == {"car": 100, "café": 50}


def test_class_is_not_scored_where_it_is_not_annotated(tmp_path):
    complete, partial = create_record([A, B], [0, 1]), create_record([A], [0], "b.jpg")
    detections = [create_detections([A, B], [0, 1], [score, score]) for score in (0.5, 0.9)]
    unmasked = Evaluation(NAMES, [complete, partial], detections)
    masked = Evaluation(NAMES, [complete, replace(partial, annotated=np.array([True, False, True]))], detections)
    masked.save(tmp_path / "stage.npz")
    loaded = Evaluation.load(tmp_path / "stage.npz")
    assert (unmasked.score.ap50, masked.score.ap50, loaded.score.ap50) == (75, 100, 100)
    assert loaded.records[0].annotated is None and loaded.records[1].annotated.tolist() == [True, False, True]
    assert compute_paired_difference([loaded], [unmasked]).mean == 25


def test_format_1_opens_and_a_newer_format_is_refused(tmp_path):
    arrays = {"metric": "coco", "names": NAMES, "images": ["a.jpg"], "true_starts": [0, 2], "found_starts": [0, 2]}
    arrays |= {"true_boxes": [A, B], "true_classes": [0, IGNORE]}
    arrays |= {"found_boxes": [B, A], "found_classes": [0, 0], "found_scores": [0.9, 0.8]}
    np.savez(tmp_path / "old.npz", format=1, **arrays)
    np.savez(tmp_path / "new.npz", format=3, **arrays)
    assert Evaluation.load(tmp_path / "old.npz").score.ap50 == 100
    with pytest.raises(YolonsaError, match="format 3"):
        Evaluation.load(tmp_path / "new.npz")


def test_save_and_load_preserve_the_score(tmp_path):
    evaluation = create_noisy_evaluation(1, "voc")
    evaluation.save(tmp_path / "stage.npz")
    loaded = Evaluation.load(tmp_path / "stage.npz")
    assert loaded.score == evaluation.score == Score.from_dict(json.loads(json.dumps(asdict(evaluation.score))))
    assert [record.image for record in loaded.records] == [record.image for record in evaluation.records]


@pytest.mark.parametrize("metric", ["coco", "voc"])
def test_weighted_ap50_matches_explicit_resampling(metric):
    evaluation = create_noisy_evaluation(2, metric)
    resamples = [*np.random.default_rng(0).integers(0, 40, (5, 40)), *np.arange(6)[:, None]]
    expected = [
        Evaluation(
            NAMES, [evaluation.records[i] for i in resample], [evaluation.detections[i] for i in resample], metric
        )
        for resample in resamples
    ]
    weights = np.array([np.bincount(resample, minlength=40) for resample in resamples])
    assert compute_weighted_ap50(evaluation, weights) == pytest.approx([sample.score.ap50 for sample in expected])


def test_interval_excludes_zero_only_for_a_systematic_difference():
    accurate, inaccurate = (
        [create_noisy_evaluation(1), create_noisy_evaluation(2)],
        [create_noisy_evaluation(3, jitter=0.08)],
    )
    gain = compute_paired_difference(accurate, inaccurate)
    assert gain.mean == pytest.approx((accurate[0].score.ap50 + accurate[1].score.ap50) / 2 - inaccurate[0].score.ap50)
    assert 0 < gain.low < gain.mean < gain.high
    seed_difference = compute_paired_difference(accurate[:1], accurate[1:])
    assert seed_difference.low < 0 < seed_difference.high


def test_images_are_paired_by_path():
    evaluation = create_noisy_evaluation(1)
    difference = compute_paired_difference(
        [evaluation], [Evaluation(NAMES, evaluation.records[::-1], evaluation.detections[::-1])]
    )
    assert (difference.low, difference.high) == (0, 0)
    with pytest.raises(YolonsaError, match="different val images"):
        compute_paired_difference([evaluation], [create_noisy_evaluation(1, images=39)])
