"""Class transfer, one-channel checkpoints, and the BatchNorm eps of saved files."""

from copy import deepcopy

import cv2
import pytest
import timm
import torch
from torch import nn
from ultralytics.nn.tasks import DetectionModel

import yolonsa
from yolonsa.detectors import hub
from yolonsa.detectors.loading import build_detector, load_detector, load_initial_detector
from yolonsa.detectors.yolo.detector import YoloDetector

IMAGES = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def list_norms(module):
    return [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]


@torch.no_grad()
def calibrate(network, images=IMAGES):
    """Set the running statistics from `images`, so that the output of an untrained network depends on its input."""
    for norm in list_norms(network):
        norm.momentum = 1.0
    network.train()(images)
    return network.eval()


@torch.no_grad()
def predict(detector, images=IMAGES):
    return detector.candidates(detector(images))


@pytest.mark.parametrize(
    ("stored_names", "names", "expected_indices"),
    [
        (["car", "bus", "Straße"], ["STRASSE ", "Car", "bus"], [2, 0, 1]),
        (["blé", "bus"], ["tram", "ble\u0301"], [None, 0]),
        (["0", "1"], ["1", "0"], [1, 0]),
        (["car", "bus"], ["voiture", "autobus"], [0, 1]),
        (["car", "bus"], ["tram"], [None]),
        ([f"class {index}" for index in range(80)], ["class 5", "tram", "Class 2"], [5, None, 2]),
    ],
)
def test_class_outputs_are_transferred_by_name(stored_names, names, expected_indices, tiny_model, tmp_path):
    calibrate(build_detector(str(tiny_model), stored_names, False)).save(path := tmp_path / "best.pt", 64)
    stored = predict(load_detector(path)[0])
    build_detector(str(path), names, True).save(tmp_path / "second.pt", 64)
    actual = predict(build_detector(str(tmp_path / "second.pt"), names, True).eval())
    torch.testing.assert_close(actual[:, :4], stored[:, :4])
    for index, stored_index in enumerate(expected_indices):
        errors = (actual[:, 4 + index, None].log() - stored[:, 4:].log()).abs().amax((0, 2))
        assert (errors < 1e-4).nonzero().flatten().tolist() == ([] if stored_index is None else [stored_index])


def test_a_one_channel_checkpoint_computes_the_same_on_rgb_images(tiny_model, tmp_path):
    pixels = IMAGES.permute(0, 2, 3, 1).flatten(0, 1).numpy()
    gray = torch.from_numpy(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)).view(4, 1, 64, 64)
    network = calibrate(DetectionModel(str(tiny_model), ch=1, verbose=False), gray)
    torch.save({"model": network}, path := tmp_path / "gray.pt")
    for detector in (load_detector(path)[0], build_detector(str(path), ["0", "1"], True).eval()):
        torch.testing.assert_close(predict(detector), network(gray)[0], atol=1e-3, rtol=1e-4)
    assert yolonsa.export(model=str(path), format="onnx", imgsz=64).error < 1e-3


def test_a_multispectral_checkpoint_is_refused(tiny_model, tmp_path):
    torch.save({"model": DetectionModel(str(tiny_model), ch=4, verbose=False)}, tmp_path / "best.pt")
    with pytest.raises(yolonsa.YolonsaError, match=r"best\.pt takes images of 4 channels"):
        load_detector(tmp_path / "best.pt")


@pytest.mark.parametrize(
    ("model", "pretrained"), [("yolo11n.yaml", True), ("yolo-mnv3s", True), ("fcos-vgg16", True), ("yolo11n.pt", False)]
)
def test_a_model_without_a_trained_head_has_no_initial_detector(model, pretrained):
    assert load_initial_detector(model, pretrained) is None


def assert_same_function(actual, expected):
    """Compare the backbone features of two networks in eval mode and in train mode."""
    for training in (False, True):
        with torch.no_grad():
            first, second = (deepcopy(item.model[0]).train(training)(IMAGES)[-1] for item in (actual, expected))
        assert (first - second).norm() < 1e-3 * second.norm()


def test_saved_mobilenet_is_invariant_to_an_ultralytics_rebuild_and_loads_bit_for_bit(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "load_hub_weights", lambda _: timm.create_model("mobilenetv3_small_100").state_dict())
    detector = calibrate(build_detector("yolo-mnv3s", ["car"], True))
    detector.save(path := tmp_path / "best.pt", 64)
    stored = torch.load(path, weights_only=False)["model"]
    rebuilt = DetectionModel(stored.yaml, verbose=False)
    rebuilt.load(stored, verbose=False)
    assert_same_function(rebuilt, detector.network)
    rebuilt.load(detector.network, verbose=False)
    with pytest.raises(AssertionError):
        assert_same_function(rebuilt, detector.network)
    for loaded in (load_detector(path)[0], build_detector(str(path), ["car"], True)):
        torch.testing.assert_close(loaded.state_dict(), detector.state_dict(), atol=0, rtol=0)
        assert [norm.eps for norm in list_norms(loaded)] == [norm.eps for norm in list_norms(detector)]


def test_a_file_that_stores_eps_1e_5_computes_the_same(tmp_path):
    network = build_detector("yolo-mnv3s", ["car"], False).network
    for norm in list_norms(network.model[0]):
        norm.eps = 1e-5
    torch.save({"model": calibrate(network), "yolonsa_format": 1}, path := tmp_path / "old.pt")
    for loaded in (load_detector(path)[0], build_detector(str(path), ["car"], True).eval()):
        assert_same_function(loaded.network, network)
        torch.testing.assert_close(predict(loaded), predict(YoloDetector(network, ["car"])), atol=1e-2, rtol=1e-3)
