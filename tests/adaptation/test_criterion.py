"""TrainingCriterion on real detectors."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import chain
from unittest.mock import patch

import pytest
import torch

from yolonsa.adaptation.criterion import TrainingCriterion
from yolonsa.adaptation.label_completion import LabelCompleter
from yolonsa.adaptation.teacher import EmaTeacher
from yolonsa.boxes import PADDING, Boxes
from yolonsa.datasets.loading.batches import Batch
from yolonsa.detectors.loading import build_detector
from yolonsa.schemes import Stage

TERMS = {f"loss/{term}" for term in ("box", "class", "hid_box", "external", "internal", "insd", "information")}
STAGE_CONFIG = {"views": ["light", "heavy"], "hid": 1, "lid": 1, "insd": 1, "lid_share": 0.5, "peak_window": 1}
TWO_OBJECTS = torch.tensor([[8.0, 8, 52, 56], [54, 10, 92, 54]])


@cache
def get_detector(model, class_count):
    torch.manual_seed(0)
    return build_detector(model, ["car", "bus"][:class_count], False).train()


def create_batch(classes):
    torch.manual_seed(0)
    classes = torch.tensor(classes)
    boxes = Boxes(TWO_OBJECTS.expand(len(classes), 2, 4), classes, torch.ones(classes.shape))
    images = torch.randint(256, (len(classes), 64, 96, 3), dtype=torch.uint8)
    return Batch(images, torch.tensor([[96.0, 64]] * len(classes)), boxes)


def create_criterion(student, counts, dtype=None, **overrides):
    stage = Stage(name="stage", streams=counts, steps=1, **STAGE_CONFIG | overrides)
    return TrainingCriterion(
        student, EmaTeacher(student, 0.9), stage, counts, lambda: torch.autocast("cpu", dtype, bool(dtype))
    )


def list_backbone_parameters(student):
    weights = chain(*(part.parameters() for part in student.parts()["backbone"]))
    return [weight for weight in weights if weight.requires_grad]


@pytest.mark.parametrize("model", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml", "faster-rcnn-mobilenet"])
def test_every_term_trains_the_backbone(model):
    student = get_detector(model, 2)
    criterion = create_criterion(student, {"source": 2}, information=1)
    terms = criterion(create_batch([[0, 1]] * 2))
    assert terms.keys() >= TERMS
    for name, value in terms.items():
        gradient = torch.autograd.grad(value, list_backbone_parameters(student)[-1], retain_graph=True)[0]
        assert gradient.isfinite().all() and gradient.any(), name
    assert not any(weight.requires_grad for weight in criterion.teacher.model.parameters())


@pytest.mark.parametrize("model", ["yolo11n.yaml", "yolo26n.yaml", "faster-rcnn-mobilenet"])
@pytest.mark.parametrize(
    ("class_index", "dtype"), [(PADDING, None), (0, torch.bfloat16)], ids=["no boxes", "one class in half precision"]
)
def test_terms_and_gradients_are_finite(model, class_index, dtype):
    student = get_detector(model, 1)
    criterion = create_criterion(student, {"source": 1, "unlabelled": 1}, dtype, information=1, pseudo_conf=1)
    terms = criterion(create_batch([[class_index, class_index], [PADDING, PADDING]]))
    assert terms.keys() >= TERMS | {"pseudo_labels"}
    assert all(value.isfinite() for value in terms.values())
    assert (terms["loss/external"] > 0) == (class_index == 0)
    gradients = torch.autograd.grad(sum(terms.values()), list_backbone_parameters(student), allow_unused=True)
    assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)


@pytest.mark.parametrize("counts", [(6, 0), (3, 3), (1, 5), (5, 1), (0, 6)], ids=str)
@pytest.mark.parametrize("lid_share", [0.1, 0.5, 1])
@pytest.mark.parametrize("labels", ["teacher", "labeller"])
def test_teacher_outputs_match_the_images_of_the_light_view(counts, lid_share, labels):
    counts = {name: count for name, count in zip(("source", "unlabelled"), counts, strict=True) if count}
    criterion = create_criterion(get_detector("yolov8n.yaml", 2), counts, lid_share=lid_share, labels=labels)
    batch, run_teacher = create_batch([[0, 1]] * 6), criterion.run_teacher

    def run_and_record_images(images):
        outputs = run_teacher(images)
        outputs.tensors["images"] = images
        return outputs

    criterion.run_teacher = run_and_record_images
    inputs = criterion.prepare_inputs(batch)
    light_indices = inputs.views["light"].warp.image_indices[:, 0]
    assert len(light_indices) == max(2, round(6 * lid_share))
    assert torch.equal(inputs.teacher_outputs.tensors["images"], batch.images[light_indices].permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(("labels", "expected"), [("teacher", [1]), ("labeller", [0]), ("both", [0])])
def test_only_unlabelled_images_get_pseudo_labels(labels, expected):
    overrides = {"labels": labels, "views": ["heavy"], "pseudo_conf": 0.3, "pseudo_band": 1}
    criterion = create_criterion(get_detector("yolov8n.yaml", 2), {"source": 1, "unlabelled": 1}, **overrides)
    criterion.teacher.model.candidates = lambda _: torch.tensor([[[70.0], [30], [20], [20], [0], [0.9]]])
    boxes = criterion.prepare_inputs(create_batch([[1, 0], [0, PADDING]])).augmentation_input.boxes
    assert boxes.classes[0].tolist() == [1, 0]
    assert torch.equal(boxes.xyxy[0], TWO_OBJECTS)
    assert boxes.classes[1][boxes.objects[1]].tolist() == expected


@pytest.mark.parametrize(("model", "soft"), [("yolo11n.yaml", True), ("faster-rcnn-mobilenet", False)])
def test_low_score_boxes_are_labels_only_with_soft_label_support(model, soft):
    overrides = {"pseudo_soft": True, "pseudo_conf": 0.6, "pseudo_band": 0.25}
    criterion = create_criterion(get_detector(model, 2), {"unlabelled": 2}, **overrides)
    labels = criterion.labeller(Boxes(TWO_OBJECTS[None], torch.tensor([[0, 1]]), torch.tensor([[0.9, 0.2]])))
    assert labels.objects.tolist() == [[True, soft]]
    assert labels.ignored.tolist() == [[False, not soft]]


@pytest.mark.parametrize(("labels", "kept"), [("teacher", False), ("labeller", True)])
def test_detector_threshold_floor_applies_only_to_teacher_labels(labels, kept):
    criterion = create_criterion(get_detector("faster-rcnn-mobilenet", 2), {"unlabelled": 2}, labels=labels)
    targets = criterion.labeller(Boxes(TWO_OBJECTS[None], torch.tensor([[0, 0]]), torch.tensor([[0.9, 0.6]])))
    assert targets.objects.tolist() == [[True, kept]]


def test_yolo_step_with_unannotated_classes_reads_no_tensor_value():
    """A tensor on the meta device has no values, so a data-dependent shape or a host synchronisation would raise."""
    student, batch = deepcopy(get_detector("yolov8n.yaml", 2)).to("meta"), create_batch([[0, 0]] * 4)
    criterion = create_criterion(student, {"source": 2, "unlabelled": 2}, views=["heavy"]).to("meta")
    known_classes, image_indices = torch.ones(2, dtype=torch.bool, device="meta"), torch.arange(2, device="meta")
    criterion.completer = LabelCompleter(criterion.teacher.model, known_classes, image_indices, 0.4, criterion.limits)
    boxes = replace(batch.boxes, tiles=torch.zeros(4, 1, 4), annotated=torch.zeros(4, 1, 2, dtype=torch.bool))
    with patch("torch.autocast", lambda *_, **__: nullcontext()):
        assert criterion(replace(batch, boxes=boxes).to(torch.device("meta")))["loss/hid_class"].shape == ()


@pytest.mark.parametrize(
    ("counts", "pseudo_box", "trains_boxes"),
    [
        ({"source": 1, "unlabelled": 1}, 1, True),
        ({"source": 1, "unlabelled": 1}, 0, False),
        ({"unlabelled": 2}, 0, True),
    ],
)
def test_pseudo_box_weights_only_the_box_loss_of_pseudo_labels(counts, pseudo_box, trains_boxes):
    overrides = {"views": ["plain"], "labels": "labeller", "pseudo_box": pseudo_box}
    criterion = create_criterion(get_detector("yolo11n.yaml", 2), counts, **overrides)
    terms = criterion(create_batch([[PADDING, PADDING], [0, 1]]))
    assert terms["pseudo_labels"] > 0
    assert bool(terms["loss/box"]) == bool(terms["loss/sides"]) == trains_boxes
    if "source" in counts:
        assert criterion(create_batch([[0, 1], [0, 1]]))["loss/box"] > 0


def test_original_view_takes_the_detection_loss_from_the_light_view():
    student, batch = deepcopy(get_detector("yolov8n.yaml", 2)).eval(), create_batch([[0, 1]] * 2)
    terms = create_criterion(student, {"source": 2}, views=["original", "light"], lid_formula="paper")(batch)
    expected = student.losses(student(batch.images.permute(0, 3, 1, 2) / 255), batch.boxes)
    torch.testing.assert_close({name: terms[f"loss/{name}"] for name in expected}, expected)
    assert terms["loss/internal"] > 0


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"views": ["original", "light"]}, ["original"]),
        ({}, ["heavy"]),
        ({"hid": 0}, ["light"]),
        ({"lid": 1}, ["light", "heavy"]),
        ({"insd": 1}, ["light", "heavy"]),
        ({"information": 1}, ["light", "heavy"]),
    ],
)
def test_light_view_is_built_only_if_a_loss_needs_it(keys, expected):
    keys = {"lid": 0, "insd": 0, "information": 0} | keys
    criterion = create_criterion(get_detector("yolov8n.yaml", 2), {"source": 2}, **keys)
    assert list(criterion.prepare_inputs(create_batch([[0, 1]] * 2)).views) == expected


def test_detection_losses_of_plain_and_light_views_add_up():
    student = deepcopy(get_detector("yolov8n.yaml", 2))
    student.losses = lambda *_: {"box": torch.ones(())}
    criterion = create_criterion(student, {"source": 4}, views=["plain", "light"], lid=0, insd=0)
    assert criterion(create_batch([[0, 1]] * 4))["loss/box"] == 1.5


def test_source_zoom_applies_to_source_images_only():
    counts, overrides = {"labelled": 1, "source": 2, "unlabelled": 1}, {"views": ["plain"], "labels": "labeller"}
    criterion = create_criterion(get_detector("yolov8n.yaml", 2), counts, source_zoom=2, scale=0, **overrides)
    warp = criterion.prepare_inputs(create_batch([[0, 1]] * 4)).views["plain"].warp
    assert torch.equal(warp.zoom[..., 1], torch.tensor([1.0, 2, 2, 1])[warp.image_indices])
