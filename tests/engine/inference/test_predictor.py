import numpy as np
import pytest
import torch
from torch import nn
from ultralytics.nn.modules import Conv2

from yolonsa.datasets.data_file import load_data
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.engine.acceleration.conv_bn_fusion import fuse_conv_bn
from yolonsa.engine.inference import predictor
from yolonsa.engine.inference.predictor import (
    Frame,
    InferenceBackend,
    batch_frames,
    detect_objects,
    evaluate_detector,
    map_in_threads,
)


def list_batch_norms(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


def create_frames(*shapes):
    return [Frame(index, np.zeros((*shape, 3), np.uint8)) for index, shape in enumerate(shapes)]


def test_evaluate_detector_preserves_weights_mode_and_rng_state(block_dataset, block_weights):
    detector = load_detector(block_weights)[0].train()
    records = load_data(str(block_dataset / "data.yaml"), names=detector.names).target.read_split("val").records
    weights = {name: tensor.clone() for name, tensor in detector.state_dict().items()}
    rng_state = torch.get_rng_state()
    assert evaluate_detector(detector, records, 64).score.ap50 > 95
    assert all(module.training for module in detector.modules())
    assert all(torch.equal(tensor, weights[name]) for name, tensor in detector.state_dict().items())
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("model", ["yolo26n.yaml", "yolo-mnv3s"])
def test_fusion_removes_batch_norms_and_preserves_output(model):
    detector, images = build_detector(model, ["a"], False).eval(), torch.rand(1, 3, 64, 96)
    for norm in list_batch_norms(detector):
        norm.running_mean.normal_(std=0.1)
        norm.running_var.uniform_(0.2, 1)
    fused = fuse_conv_bn(detector)
    assert list_batch_norms(detector) and not list_batch_norms(fused)
    for name, expected in detector(images).tensors.items():
        torch.testing.assert_close(fused(images).tensors[name], expected, atol=1e-4, rtol=1e-3)


def test_batch_norm_after_summed_convolutions_is_not_fused():
    block = Conv2(3, 4)
    block.stride = 32
    assert len(list_batch_norms(fuse_conv_bn(block))) == 1


def test_frames_are_grouped_by_padded_shape():
    groups = list(
        batch_frames(InferenceBackend(["a"], 64, None), create_frames((30, 64), (64, 30), (20, 64), (30, 64)), 2)
    )
    assert [[frame.index for frame in group] for group, _ in groups] == [[0, 2], [1], [3]]
    images = groups[0][1]
    assert images.shape == (2, 3, 32, 64)
    assert not images[1, :, :20].any() and (images[1, :, 20:] == 114 / 255).all()


def test_memory_limit_flushes_incomplete_batches(monkeypatch):
    monkeypatch.setattr(predictor, "MAX_PENDING_BYTES", 64 * 64 * 3)
    assert [
        len(group) for group, _ in batch_frames(InferenceBackend(["a"], 64, None), create_frames(*[(64, 64)] * 5), 16)
    ] == [2, 2, 1]


def test_boxes_are_normalised_and_clipped_to_the_image():
    rows = torch.tensor([[60, 10, 16, 10, 0.9], [10, 28, 8, 6, 0.8]])
    [(_, detections)] = detect_objects(InferenceBackend(["a"], 64, lambda _: rows.T[None]), create_frames((20, 64)))
    assert detections.boxes.tolist() == [[52 / 64, 0.25, 1, 0.75]]


def test_map_in_threads_preserves_order_and_bounds_prefetch():
    items = iter(range(100))
    results = map_in_threads(lambda item: -item, items, buffer_size=4)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    assert next(items) == 3 + 4
