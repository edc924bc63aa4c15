"""Prediction that computes only the confident boxes, against the dense head."""

import pytest
import torch

from yolonsa.detectors.loading import build_detector
from yolonsa.engine.acceleration.conv_bn_fusion import fuse_conv_bn

IMAGES = torch.rand(2, 3, 160, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=["yolov8n.yaml", "yolo26n.yaml"])
def detector(request):
    torch.manual_seed(0)
    detector = build_detector(request.param, ["a", "b"], pretrained=False)
    for layer in detector.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # so that the random network's outputs vary between cells
    for layer in detector.list_class_layers():
        torch.nn.init.zeros_(layer.bias)
    with torch.no_grad():
        detector.train()(IMAGES)
    return detector.eval().requires_grad_(False)


@pytest.mark.parametrize("prepare", [lambda detector: detector, fuse_conv_bn], ids=["unfused", "fused"])
@pytest.mark.parametrize("quantile", [0.0, 0.98, 1.0])
def test_confident_candidates_match_the_dense_head(detector, prepare, quantile):
    detector = prepare(detector)
    expected = detector.candidates(detector(IMAGES))
    best_scores = expected[:, 4:].amax(1)
    min_conf = float(best_scores.quantile(quantile)) + 1e-5
    actual, mask = detector.predict_candidates(IMAGES, min_conf), best_scores > min_conf

    assert mask.any() == (quantile < 1)
    torch.testing.assert_close(actual[:, 4:], expected[:, 4:])
    torch.testing.assert_close(actual.mT[mask], expected.mT[mask], atol=1e-2, rtol=1e-4)


def test_box_tower_is_not_run_densely_for_few_candidates(detector):
    min_conf = float(detector.candidates(detector(IMAGES))[:, 4:].amax(1).quantile(0.99))
    calls = []
    with detector.head.cv2[0].register_forward_hook(lambda *_: calls.append("dense")):
        detector.predict_candidates(IMAGES, min_conf)
        assert calls == []
        detector.predict_candidates(IMAGES, 0)
    assert calls == ["dense"]
