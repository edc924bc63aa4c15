"""The undocumented Ultralytics names that the package relies on, against the installed release."""

import ast
from pathlib import Path

import pytest
import torch
from ultralytics.nn.distill_model import DistillationModel

import yolonsa
from yolonsa.detectors import ultralytics_adapter as adapter
from yolonsa.detectors.loading import build_detector, load_detector, load_initial_detector
from yolonsa.engine.inference.backends import load_export_backend
from yolonsa.files import get_cache_directory

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
DOCUMENTED_IMPORTS = {
    "ultralytics.YOLO",
    "ultralytics.models.yolo.detect.DetectionTrainer",
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_other_module_imports_ultralytics():
    package = Path(yolonsa.__file__).parent
    violations = [
        (path.name, name)
        for path in package.rglob("*.py")
        for name in list_imports(path)
        if name.split(".")[0] == "ultralytics" and path != Path(adapter.__file__)
        if not (path.parent.name == "integrations" and name in DOCUMENTED_IMPORTS)
    ]
    assert "ultralytics.nn.tasks._SafeLoad" in list_imports(Path(adapter.__file__))
    assert not violations


def test_official_checkpoints_are_the_detection_ones():
    expected = "yolo11n yolo26n-objv1-150 yolo26x-distill yolov8n-oiv7 yolo11n-grayscale yolov3-tinyu yolov5n6u"
    excluded = "yolo_nas_s yolo11n-seg yolo26n-objv1-seg yolo26n-sem-ade20k yolo26n-ocr yolov8s-worldv2 yoloe-11s-seg"
    stems = {name.removesuffix(".pt") for name in adapter.OFFICIAL_CHECKPOINTS}
    assert stems >= set(expected.split())
    assert stems.isdisjoint(excluded.split())


def test_every_official_checkpoint_has_a_detection_architecture_of_its_scale():
    for name in set(map(adapter.get_architecture_name, adapter.OFFICIAL_CHECKPOINTS)):
        architecture = adapter.load_architecture(name)
        assert architecture["head"][-1][2] in ("Detect", "v10Detect"), name
        assert len(architecture["head"][-1][0]) == (4 if "p6" in name else 2 if "tiny" in name else 3), name
        if len(architecture.get("scales", ())) > 1:
            assert architecture["scale"] == name.removesuffix(".yaml").removesuffix("-p6")[-1]


@pytest.mark.parametrize("name", ["yolo26n-objv1-150.pt", "yolov8n-oiv7"])
def test_a_hyphenated_official_name_loads_from_the_cache_or_starts_random(name, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path))
    stub = build_detector(name, ["bus", "car"], pretrained=False)
    assert not list(tmp_path.rglob("*.pt"))
    stub.save(get_cache_directory("weights") / f"{name.removesuffix('.pt')}.pt", 96)
    assert torch.equal(next(build_detector(name, ["car"], True).parameters()), next(stub.parameters()))
    initial, imgsz = load_initial_detector(name, True)
    assert (initial.names, imgsz, initial.training) == (["bus", "car"], 96, False)


@pytest.mark.parametrize("name", ["yolo11n-seg.pt", "rtdetr-l.pt"])
def test_an_official_checkpoint_of_another_kind_is_refused(name):
    with pytest.raises(yolonsa.YolonsaError, match="not a YOLO detection model"):
        build_detector(name, ["car"], True)


@pytest.mark.parametrize(
    ("name", "branches", "bin_count"),
    [("yolo11n.yaml", ["many"], 16), ("yolov10n.yaml", ["many", "one"], 16), ("yolo26n.yaml", ["many", "one"], 1)],
)
def test_head_inputs_and_branches_reproduce_the_ultralytics_forward_pass(name, branches, bin_count):
    network = adapter.build_network(adapter.load_architecture(name), ["car"])
    backbone, neck, (head,) = adapter.split_layers(network)
    assert [*backbone, *neck, head] == list(network.model) and adapter.is_detection_network(network)
    assert (list(adapter.get_head_branches(head)), adapter.get_bin_count(head)) == (branches, bin_count)
    assert {layer.eps for layer in network.modules() if hasattr(layer, "eps")} == {adapter.BATCH_NORM_EPS}
    with torch.no_grad():
        features, expected = adapter.compute_head_inputs(network, IMAGES), network(IMAGES)
        for branch_name, branch in adapter.get_head_branches(head).items():
            for key, towers in zip(("boxes", "scores"), branch, strict=True):
                actual = torch.cat([tower(maps).flatten(2) for tower, maps in zip(towers, features, strict=True)], 2)
                torch.testing.assert_close(actual, expected.get(f"one2{branch_name}", expected)[key])


@pytest.mark.parametrize("end2end", [False, True])
def test_a_fused_checkpoint_predicts_with_its_remaining_branch(end2end, tmp_path):
    network = adapter.build_network(adapter.load_architecture("yolo26n.yaml"), ["car"]).eval()
    network.end2end = end2end
    torch.save({"model": network.fuse(verbose=False)}, tmp_path / "fused.pt")
    detector, _ = load_detector(tmp_path / "fused.pt")
    with torch.no_grad():
        expected = network(IMAGES)[1]["one2one"] if end2end else network(IMAGES)[1]
        torch.testing.assert_close(detector.candidates(detector(IMAGES))[:, 4:], expected["scores"].sigmoid())


def test_a_distillation_checkpoint_loads_its_student(tiny_model, tmp_path):
    teacher, student = (adapter.build_network(adapter.load_architecture(str(tiny_model)), ["car"]) for _ in range(2))
    student.args = adapter.get_cfg(overrides={"imgsz": 64})
    torch.save({"ema": DistillationModel(teacher, student)}, tmp_path / "last.pt")
    detector, _ = load_detector(tmp_path / "last.pt")
    torch.testing.assert_close(detector.network.state_dict(), student.state_dict())
    assert not any(layer._forward_hooks for layer in detector.modules())


def test_ultralytics_one_channel_export_has_metadata_and_runs_on_rgb_images(tiny_model, tmp_path):
    network = adapter.DetectionModel(str(tiny_model), ch=1, verbose=False).eval()
    network.names = {0: "car", 1: "bus"}
    assert {"onnx", "torchscript"} <= set(adapter.list_export_formats()) and "-" not in adapter.list_export_formats()
    path = adapter.export_network(network, tmp_path / "gray.pt", {"format": "onnx", "imgsz": 64, "batch": 1})
    assert path == tmp_path / "gray.onnx" and adapter.read_export_metadata(path)["task"] == "detect"
    assert adapter.read_export_metadata(tiny_model) == {}
    gray = IMAGES[:, :1].contiguous()
    actual = load_export_backend(path).candidates(gray.expand(-1, 3, -1, -1))
    torch.testing.assert_close(actual, network(gray)[0], atol=1e-4, rtol=1e-5)


def test_coco_names_are_in_index_order():
    names = adapter.read_coco_names()
    assert (len(names), names[0], names[2]) == (80, "person", "car")


def test_the_configuration_and_metrics_have_the_attributes_that_callbacks_read():
    metrics = adapter.DetMetrics({0: "car"})
    assert type(metrics.box) is adapter.Metric and "metrics/mAP50(B)" in metrics.keys
    assert vars(adapter.get_cfg()).keys() >= {"data", "epochs", "imgsz", "model"}
