"""The YOLO assigner and loss against the locked Ultralytics, on crowded scenes with thin and tiny objects."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torchvision.ops import box_convert
from ultralytics.cfg import get_cfg
from ultralytics.utils.loss import v8DetectionLoss

from yolonsa.boxes import PADDING, Boxes
from yolonsa.detectors.yolo import assigner
from yolonsa.detectors.yolo.loss import compute_yolo_loss, create_anchor_points, create_dfl_bias

BATCH_SIZE, CLASS_COUNT, OBJECT_COUNT = 3, 4, 24
HEIGHT, WIDTH = 96, 640
LEVELS = [8.0, 16.0, 32.0]


def create_inputs(bin_count):
    maps = [torch.zeros(BATCH_SIZE, 1, HEIGHT // int(stride), WIDTH // int(stride)) for stride in LEVELS]
    centres, strides = create_anchor_points(maps, LEVELS)
    sides = torch.randn(BATCH_SIZE, 4 * bin_count, len(centres))
    sides = sides + create_dfl_bias(bin_count)[:, None] if bin_count > 1 else 2 + sides / 2
    logits = torch.randn(BATCH_SIZE, CLASS_COUNT, len(centres)) - 2
    fractions = torch.rand(2, BATCH_SIZE, OBJECT_COUNT, 2)
    sizes = 0.02 + 0.9 * fractions[0] ** 3
    corners = torch.cat([fractions[1] * (1 - sizes), fractions[1] * (1 - sizes) + sizes], 2)
    xyxy = torch.stack([corners[..., index] * (WIDTH, HEIGHT)[index % 2] for index in range(4)], 2)
    classes = torch.randint(CLASS_COUNT, (BATCH_SIZE, OBJECT_COUNT))
    classes = classes.masked_fill(torch.rand(classes.shape) < 0.3, PADDING)
    targets = Boxes(xyxy, classes, torch.ones_like(xyxy[..., 0]))
    return maps, sides.requires_grad_(), logits.requires_grad_(), centres, strides, targets


def compute_reference_loss(maps, sides, logits, targets, one_to_one):
    head = SimpleNamespace(stride=torch.tensor(LEVELS), nc=CLASS_COUNT, reg_max=sides.shape[1] // 4)
    model = SimpleNamespace(parameters=lambda: iter([sides]), args=get_cfg(), model=[head])
    criterion = v8DetectionLoss(model, 7, 1) if one_to_one else v8DetectionLoss(model)
    batch = {
        "batch_idx": targets.objects.nonzero()[:, 0],
        "cls": targets.classes[targets.objects],
        "bboxes": box_convert(targets.xyxy[targets.objects] / torch.tensor([WIDTH, HEIGHT] * 2), "xyxy", "cxcywh"),
    }
    return criterion({"boxes": sides, "scores": logits, "feats": maps}, batch)[0] / BATCH_SIZE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("chunk_size", [1, 2**24])
@pytest.mark.parametrize("one_to_one", [False, True])
@pytest.mark.parametrize("bin_count", [1, 16])
def test_loss_and_gradients_match_ultralytics(bin_count, one_to_one, chunk_size, seed, monkeypatch):
    monkeypatch.setattr(assigner, "CPU_CHUNK_SIZE", chunk_size)
    torch.manual_seed(seed)
    maps, sides, logits, centres, strides, targets = create_inputs(bin_count)
    expected = compute_reference_loss(maps, sides, logits, targets, one_to_one)
    terms = compute_yolo_loss(sides, logits, centres, strides, LEVELS, (HEIGHT, WIDTH), targets, one_to_one)
    actual = torch.stack(list(terms.values()))
    assert expected.all()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(loss.sum(), [sides, logits]) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("bin_count", [1, 16])
def test_batch_without_objects_has_only_a_class_loss(bin_count):
    _, sides, logits, centres, strides, targets = create_inputs(bin_count)
    empty = Boxes(torch.zeros_like(targets.xyxy), torch.full_like(targets.classes, PADDING), targets.scores)
    terms = compute_yolo_loss(sides, logits, centres, strides, LEVELS, (HEIGHT, WIDTH), empty)
    assert [bool(value) for value in terms.values()] == [False, True, False]
    assert not torch.autograd.grad(sum(terms.values()), sides)[0].any()


@pytest.mark.parametrize("one_to_one", [False, True])
@pytest.mark.parametrize("bin_count", [1, 16])
def test_loss_needs_no_tensor_values_off_the_cpu(bin_count, one_to_one, monkeypatch):
    """A fake tensor raises on a host synchronisation and on a data-dependent shape."""
    monkeypatch.setattr(FakeTensor, "is_cpu", False)
    with FakeTensorMode():
        _, sides, logits, centres, strides, targets = create_inputs(bin_count)
        terms = compute_yolo_loss(sides, logits, centres, strides, LEVELS, (HEIGHT, WIDTH), targets, one_to_one)
        assert torch.autograd.grad(sum(terms.values()), sides)[0].shape == sides.shape
        with pytest.raises(RuntimeError):
            targets.trim_padding()
