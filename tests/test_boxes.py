from dataclasses import replace

import pytest
import torch
from torchvision.ops import box_convert, nms

from yolonsa.boxes import PADDING, Boxes, apply_nms, select_top_candidates
from yolonsa.constants import IGNORE


def create_boxes(classes):
    """Return boxes whose coordinates and score equal their column index."""
    classes = torch.tensor(classes)
    columns = torch.arange(classes.shape[1]).float().expand(classes.shape)
    return Boxes(columns[..., None].expand(-1, -1, 4), classes, columns)


def test_trim_padding_preserves_order_ignored_regions_and_scores():
    trimmed = create_boxes([[PADDING, 1, PADDING, IGNORE], [PADDING, PADDING, 0, PADDING]]).trim_padding()
    assert trimmed.classes.tolist() == [[1, IGNORE], [0, PADDING]]
    assert trimmed.scores[trimmed.classes != PADDING].tolist() == [1, 3, 2]
    assert torch.equal(trimmed.xyxy[..., 0], trimmed.scores)
    assert create_boxes([[PADDING] * 3]).trim_padding().xyxy.shape == (1, 1, 4)


def test_filter_by_mask_does_not_modify_its_input():
    boxes = create_boxes([[0, IGNORE, 1]])
    assert boxes.filter_by_mask(boxes.objects).classes.tolist() == [[0, PADDING, 1]]
    assert boxes.ignored.tolist() == [[False, True, False]]


def test_concatenate_pads_to_the_largest_box_count():
    concatenated = Boxes.concatenate([create_boxes([[2]]), create_boxes([[0, 1], [1, IGNORE]])])
    assert concatenated.classes.tolist() == [[2, PADDING], [0, 1], [1, IGNORE]]
    assert concatenated[1:].xyxy[..., 0].tolist() == concatenated[1:].scores.tolist() == [[0, 1]] * 2


def test_a_box_contains_its_edges():
    boxes = Boxes(torch.tensor([[[10.0, 20, 30, 60]]]), torch.zeros(1, 1), torch.ones(1, 1))
    points = torch.tensor([[10.0, 20], [30, 60], [50, 25], [20, 19], [31, 40]])
    assert boxes.contain(points).tolist() == boxes.contain(points[None]).tolist() == [[[1, 1, 0, 0, 0]]]


def test_select_top_candidates_ranks_every_box_and_class_pair():
    candidates = torch.tensor([[[10, 20, 4, 8, 0.5, 0.75], [50, 50, 10, 10, 0.625, 0.125]]]).mT
    best = select_top_candidates(candidates, 3)
    assert best.xyxy.tolist() == [[[8, 16, 12, 24], [45, 45, 55, 55], [8, 16, 12, 24]]]
    assert (best.classes.tolist(), best.scores.tolist()) == ([[1, 0, 0]], [[0.75, 0.625, 0.5]])
    assert select_top_candidates(candidates, 99).scores.shape == (1, 4)


@pytest.mark.parametrize(("conf", "max_det"), [(0.3, 100), (0.001, 7), (1, 100)])
def test_apply_nms_matches_torchvision_per_class(conf, max_det):
    torch.manual_seed(0)
    candidates = torch.rand(2, 7, 60) * torch.tensor([60, 60, 40, 40, 1, 1, 1])[:, None]
    detections = apply_nms(candidates, conf, 0.3, max_det)
    for image, rows in enumerate(candidates):
        xyxy = box_convert(rows[:4].T, "cxcywh", "xyxy")
        kept = [
            (scores[index].item(), class_index)
            for class_index, scores in enumerate(rows[4:])
            for index in nms(xyxy, scores, 0.3)
        ]
        expected = sorted((row for row in kept if row[0] > conf), reverse=True)[:max_det]
        columns = (
            tensor[image][detections.objects[image]].tolist() for tensor in (detections.scores, detections.classes)
        )
        assert list(zip(*columns, strict=True)) == expected


def test_concatenated_images_keep_their_annotated_classes():
    partial = replace(
        create_boxes([[0]]), tiles=torch.tensor([[[0.0, 0, 9, 9]]]), annotated=torch.tensor([[[1, 0]]]) > 0
    )
    batch = Boxes.concatenate([create_boxes([[0, 1]]), partial]).trim_padding().to("cpu")
    assert batch.find_annotated_classes(torch.tensor([[4.0, 4], [-9, 50]])).tolist() == [[[1, 1]] * 2, [[1, 0]] * 2]
    assert create_boxes([[0]]).find_annotated_classes(torch.zeros(1, 2)) is None


def test_default_max_det_limits_only_the_noise():
    def count_detections(confident_count, max_det=None):
        scores = torch.tensor([0.9] * confident_count + [0.01] * 500)
        x = 10.0 * torch.arange(len(scores))
        candidates = torch.stack([x, 0 * x, 0 * x + 8, 0 * x + 8, scores])[None]
        return int(apply_nms(candidates, max_det=max_det).objects.sum())

    assert [count_detections(5), count_detections(1500), count_detections(1500, 20)] == [100, 1500, 20]
