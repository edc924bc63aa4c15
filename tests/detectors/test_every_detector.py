"""The detector protocol, for every detector."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from io import BytesIO
from itertools import chain

import pytest
import torch
from torch.overrides import TorchFunctionMode

from yolonsa import boxes as boxes_module
from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import IGNORE
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.detectors.protocol import Outputs
from yolonsa.engine.inference.backends import import_optional

SIZE = (64, 96)
OBJECT, FULL_IMAGE = [8.0, 12.0, 40.0, 44.0], [0.0, 0.0, 256.0, 256.0]


def create_images(count=2, seed=0):
    return torch.rand(count, 3, *SIZE, generator=torch.Generator().manual_seed(seed))


def create_targets(*rows):
    """Return targets with the same (box, class) `rows` in both images."""
    xyxy, classes = (torch.tensor([part] * 2) for part in zip(*rows, strict=True))
    return Boxes(xyxy, classes, torch.ones(classes.shape))


def compute_total_loss(detector, outputs, boxes):
    torch.manual_seed(0)
    return sum(detector.losses(outputs, boxes).values())


def compute_backbone_gradient(detector, value):
    weights = [weight for part in detector.parts()["backbone"] for weight in part.parameters() if weight.requires_grad]
    return torch.autograd.grad(value, weights[-1], retain_graph=True)[0].abs().sum()


@pytest.fixture(scope="module")
def detector(model, reduced_architectures):
    """An eval-mode detector with nonzero weights and calibrated BatchNorm, so that outputs depend on the image."""
    torch.manual_seed(0)
    detector = build_detector(model, ["car", "bus"], False).train()
    for layer in detector.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        for weight in detector.parameters():
            if not weight.any():
                weight.normal_(std=0.02)
        detector(create_images(4))
    return detector.eval()


@pytest.fixture(scope="module")
def outputs(detector):
    return detector(create_images())


@pytest.fixture(scope="module")
def weights_path(detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "best.pt"
    detector.save(path, 96)
    yield path
    path.unlink()


def test_every_tensor_is_in_exactly_one_part(detector):
    def list_tensor_ids(module):
        return map(id, chain(module.parameters(), module.buffers()))

    parts = detector.parts()
    assert Counter(chain.from_iterable(map(list_tensor_ids, chain(*parts.values())))) == Counter(
        list_tensor_ids(detector)
    )
    assert all(any(list(module.parameters()) for module in parts[part]) for part in ("backbone", "neck", "head"))


def test_half_precision_step_with_one_class_reaches_every_weight(model, reduced_architectures):
    detector = build_detector(model, ["car"], False).train().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = detector(create_images().contiguous(memory_format=torch.channels_last))
        edge_cases = create_targets((OBJECT, 0), ([95.0, 63.0, 96.0, 64.0], 0), ([0.0, 0.0, 96.0, 64.0], 0))
        empty = create_targets(([0.0] * 4, PADDING))
        terms = [*detector.losses(outputs, edge_cases).values(), *detector.losses(outputs, empty).values()]
    assert all(term.shape == () and term.isfinite() and term >= 0 for term in terms)
    sum(terms).backward()
    trained = [weight for weight in detector.parameters() if weight.requires_grad]
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in trained)


def test_padding_changes_no_loss(detector, outputs):
    unpadded = compute_total_loss(detector, outputs, create_targets((OBJECT, 1)))
    padded = compute_total_loss(detector, outputs, create_targets((OBJECT, 1), ([50.0, 10.0, 90.0, 50.0], PADDING)))
    assert padded.item() == pytest.approx(unpadded.item(), rel=0.05)  # a sampler draws other numbers for more boxes


def test_an_ignored_region_is_not_background(detector, outputs):
    assert compute_total_loss(detector, outputs, create_targets((FULL_IMAGE, PADDING))) > 0
    assert compute_total_loss(detector, outputs, create_targets((FULL_IMAGE, IGNORE))) == 0
    assert compute_total_loss(detector, outputs, create_targets(([0.0, 0.0, 32.0, 32.0], IGNORE))) > 0
    assert compute_total_loss(detector, outputs, create_targets((FULL_IMAGE, IGNORE), (OBJECT, 0))) > 0


def annotate_tiles(targets, tiles, annotated):
    return replace(targets, tiles=torch.tensor([tiles] * 2), annotated=torch.tensor([annotated] * 2))


def test_background_loss_applies_only_to_the_tiles_that_annotate_a_class(detector, outputs):
    halves, empty = [[0.0, 0, 48, 64], [48, 0, 96, 64]], create_targets((OBJECT, PADDING))

    def compute_loss(left, right):
        return compute_total_loss(detector, outputs, annotate_tiles(empty, halves, [left, right])).item()

    neither, both = [False, False], [True, True]
    assert compute_loss(both, both) == pytest.approx(compute_total_loss(detector, outputs, empty).item())
    assert compute_loss(neither, neither) == 0
    losses = [compute_loss(both, neither), compute_loss(neither, both), compute_loss(both, both)]
    assert min(losses) > 0 and len(set(losses)) == 3
    with_object = annotate_tiles(create_targets((OBJECT, 1)), halves, [neither, neither])
    assert compute_total_loss(detector, outputs, with_object) > 0


def test_confident_predictions_of_an_unannotated_class_are_not_penalised(detector):
    confident = deepcopy(detector)
    for layer in confident.list_class_layers():
        rows = confident.class_rows()[layer][1] if hasattr(confident, "class_rows") else 1
        layer.bias.data[rows] += 30
    if hasattr(confident, "rpn"):
        confident.rpn.cls_logits.bias.data += 30
    empty, outputs = create_targets((OBJECT, PADDING)), confident(create_images())

    def compute_loss(model, model_outputs, annotated):
        return compute_total_loss(model, model_outputs, annotate_tiles(empty, [FULL_IMAGE], [annotated])).item()

    unchanged_loss = compute_loss(detector, detector(create_images()), [True, False])
    assert compute_loss(confident, outputs, [True, False]) <= unchanged_loss * 1.001
    assert compute_loss(confident, outputs, [False, True]) > unchanged_loss


def test_chunk_size_changes_no_loss(detector, outputs, monkeypatch):
    targets = create_targets((OBJECT, 1), ([50.0, 0, 96, 30], IGNORE), ([30.0, 20, 80, 60], 0), (OBJECT, 0))
    expected = compute_total_loss(detector, outputs, targets).item()
    monkeypatch.setattr(boxes_module, "CPU_CHUNK_BYTES", 64)
    assert compute_total_loss(detector, outputs, targets).item() == pytest.approx(expected, rel=1e-6)


class TensorSizeRecorder(TorchFunctionMode):
    max_bytes = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_bytes = max(self.max_bytes, result.untyped_storage().nbytes())
        return result


def test_largest_allocation_is_bounded_for_2000_boxes(detector, monkeypatch):
    monkeypatch.setattr(boxes_module, "CPU_CHUNK_BYTES", 2**21)
    corners = torch.rand(2, 2000, 2) * 240
    classes = torch.tensor([[0] * 1000 + [IGNORE] * 1000, [0] + [PADDING] * 1999])
    targets = Boxes(torch.cat([corners, corners + 16], 2), classes, torch.ones(2, 2000))

    def measure_largest_allocation(column_count):
        with TensorSizeRecorder() as recorder:
            detector.losses(outputs, targets.select_columns(slice(column_count)))
        return recorder.max_bytes

    with torch.no_grad():
        single = detector(torch.rand(1, 3, 256, 256))
        outputs = Outputs({name: torch.cat([tensor] * 2) for name, tensor in single.tensors.items()}, single.size)
        # DETR's assignment needs its whole cost matrix: 1,360 cells by 1,000 objects.
        cost_bytes = 1360 * 1000 * 4 if hasattr(detector, "query_count") else 0
        assert measure_largest_allocation(2000) <= max(measure_largest_allocation(1), cost_bytes, 2**22)


def test_candidate_count_follows_the_stored_object_count(detector, tmp_path):
    crowded = deepcopy(detector)
    crowded.object_count = 200
    crowded.save(tmp_path / "crowded.pt", 256)
    loaded = load_detector(tmp_path / "crowded.pt")[0]
    with torch.no_grad():
        assert loaded.candidates(loaded(torch.rand(1, 3, 160, 160))).shape[2] >= 400


def test_sliced_outputs_match_outputs_of_sliced_images(detector, outputs):
    sliced, separate = detector.candidates(outputs[1:]), detector.candidates(detector(create_images()[1:]))
    assert sliced.shape[:2] == (1, 6)
    torch.testing.assert_close(sliced.sort().values, separate.sort().values, atol=0.01, rtol=0.01)


def test_maps_and_scores_train_the_backbone(detector, outputs):
    maps = detector.maps(outputs)
    assert [tuple(level.shape[2:]) for level in maps.features] == [(8, 12), (4, 6)]
    assert all(len(level) == 2 and 3 * level.shape[2] == 2 * level.shape[3] for level in maps.scores + maps.extents)
    assert all(level.min() >= 0 and level.max() <= 1 for level in maps.scores)
    for levels in (maps.features, maps.scores, maps.extents, [detector.candidates(outputs)[:, 4:]]):
        assert compute_backbone_gradient(detector, sum(level.pow(3).sum() for level in levels)) > 0


def test_instances_correspond_to_the_given_regions(detector, outputs, model):
    regions = detector.proposals(outputs)
    assert (regions is not None) == ("rcnn" in model or "detr" in model)
    if regions is not None:
        assert not regions.requires_grad
        in_order, reversed_order = detector.instances(outputs, regions), detector.instances(outputs, regions.flip(1))
        torch.testing.assert_close(in_order.features, reversed_order.features.flip(1), atol=1e-3, rtol=1e-3)
        for rows in (in_order.features, *in_order.predictions):
            assert rows.shape[:2] == regions.shape[:2]
            assert compute_backbone_gradient(detector, rows.pow(3).sum()) > 0
        outside = detector.instances(outputs, torch.tensor([[[-50.0, -50.0, -9.0, -9.0], [5.0] * 4]] * 2))
        assert all(rows.isfinite().all() for rows in (outside.features, *outside.predictions))


def test_deep_copy_and_saved_file_give_identical_candidates(detector, outputs, weights_path):
    loaded, imgsz = load_detector(weights_path)
    assert (loaded.names, imgsz) == (["car", "bus"], 96)
    for other in (loaded, deepcopy(detector)):
        assert torch.equal(other.candidates(other(create_images())), detector.candidates(outputs))


def test_class_rows_are_transferred_by_name(detector, outputs, weights_path):
    swapped = build_detector(str(weights_path), ["Bus ", "car"], True).eval()
    expected = detector.candidates(outputs)[:, [0, 1, 2, 3, 5, 4]]
    torch.testing.assert_close(swapped.candidates(swapped(create_images())), expected)


@pytest.mark.filterwarnings("ignore")
def test_onnx_agrees_on_another_image(detector, outputs):
    class Candidates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detector = detector

        def forward(self, batch):
            return self.detector.candidates(self.detector(batch))

    file = BytesIO()
    torch.onnx.export(Candidates().eval(), (create_images(1, seed=1),), file, dynamo=False, opset_version=17)
    session = import_optional("onnxruntime", "onnx").InferenceSession(file.getvalue())
    (actual,) = session.run(None, {session.get_inputs()[0].name: create_images()[:1].numpy()})
    expected = detector.candidates(outputs[:1])
    # Sorted, because ranked rows can change order on a near tie.
    torch.testing.assert_close(torch.from_numpy(actual).sort().values, expected.sort().values, atol=0.01, rtol=0.01)


def test_learns_soft_labels_matches_the_loss_behaviour(detector, outputs):
    hard_labels = create_targets((OBJECT, 1))
    soft_labels = Boxes(hard_labels.xyxy, hard_labels.classes, hard_labels.scores / 10)
    assert (
        bool(compute_total_loss(detector, outputs, hard_labels) != compute_total_loss(detector, outputs, soft_labels))
        == detector.learns_soft_labels
    )
