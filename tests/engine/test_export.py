import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from ultralytics import YOLO

import yolonsa
from yolonsa.config import ExportConfig, ValConfig
from yolonsa.datasets.io.images import read_image
from yolonsa.detectors import zoo
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.engine.export import export
from yolonsa.engine.exporting import postprocessing, quantisation
from yolonsa.engine.exporting.formats import FORMATS
from yolonsa.engine.exporting.staging import suppress_converter_warnings
from yolonsa.engine.inference.backends import load_export_backend
from yolonsa.engine.inference.predictor import Frame, detect_objects
from yolonsa.engine.val import val
from yolonsa.errors import YolonsaError
from yolonsa.terminal import log_to_console


@pytest.fixture
def weights(block_weights, tmp_path):
    return shutil.copy(block_weights, tmp_path / "best.pt")


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_export_matches_pytorch_and_loads_in_ultralytics(weights, block_dataset, format_name, dynamic):
    result = export(ExportConfig(model=weights, format=format_name, dynamic=dynamic, data=block_dataset / "data.yaml"))
    assert list_file_names(weights.parent) == sorted(
        ["best.pt", "best" + "_dynamic" * dynamic + FORMATS[format_name].suffix]
    )
    assert result.error < 1e-4 and result.domain == "target" and result.scores["pytorch"].ap50 > 95
    assert result.scores["export"].ap50_95 == pytest.approx(result.scores["pytorch"].ap50_95, abs=0.1)
    assert val(ValConfig(model=result.path, data=block_dataset / "data.yaml")).target == result.scores["export"]
    [prediction] = YOLO(result.path).predict(
        block_dataset / "photos/val/images/2.png", conf=0.5, imgsz=64, verbose=False
    )
    assert sorted(prediction.names[int(index)] for index in prediction.boxes.cls) == ["blé", "red"]


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_int8_calibrates_on_target_train_images(weights, block_dataset, format_name, monkeypatch, capsys):
    read_paths, read_frames = set(), quantisation.read_frames
    monkeypatch.setattr(
        quantisation, "read_frames", lambda paths, size: read_paths.update(paths) or read_frames(paths, size)
    )
    with log_to_console():
        result = export(ExportConfig(model=weights, format=format_name, int8=True, data=block_dataset / "data.yaml"))
    assert read_paths == set(map(str, block_dataset.glob("photos/train/images/*")))
    assert list_file_names(weights.parent) == ["best.pt", f"best_int8{FORMATS[format_name].suffix}"]
    graph = (result.path / "model.xml" if result.path.is_dir() else result.path).read_bytes()
    assert (b"QuantizeLinear" if format_name == "onnx" else b"FakeQuantize") in graph
    assert result.scores["export"].ap50 > 90 and result.milliseconds.keys() == {"pytorch", "float", "export"}
    output = capsys.readouterr().out
    assert output.startswith("Exported ") and "from PyTorch" in output


def test_int8_never_calibrates_on_source_images(weights, block_dataset, tmp_path):
    (tmp_path / "sim.yaml").write_text(
        f"path: {block_dataset / 'renders'}\ntrain: train\nval: val\nnames: [other, red]\n"
    )
    with pytest.raises(YolonsaError, match="target's train images"):
        export(ExportConfig(model=weights, int8=True, data=tmp_path / "sim.yaml"))


def test_failed_verification_keeps_the_previous_export(weights, monkeypatch):
    previous_export = export(ExportConfig(model=weights)).path.read_bytes()

    def write_corrupted_model(model, *arguments, write=FORMATS["onnx"].write):
        next(model.parameters()).mul_(1.5)
        write(model, *arguments)

    monkeypatch.setitem(FORMATS, "onnx", replace(FORMATS["onnx"], write=write_corrupted_model))
    with pytest.raises(YolonsaError, match="differs from PyTorch"):
        export(ExportConfig(model=weights))
    assert list_file_names(weights.parent) == ["best.onnx", "best.pt"]
    assert weights.with_suffix(".onnx").read_bytes() == previous_export


def test_converter_warnings_are_suppressed_without_affecting_other_loggers(caplog, monkeypatch):
    monkeypatch.setattr("yolonsa.engine.exporting.staging.CONVERTER_LOGGERS", ("converter",))
    with suppress_converter_warnings():
        logging.getLogger("converter").warning("suppressed")
        logging.getLogger("application").warning("unrelated")
    logging.getLogger("converter").warning("restored")
    assert caplog.messages == ["unrelated", "restored"]


def test_only_a_yolonsa_export_of_the_same_variant_is_overwritten(weights):
    weights.with_suffix(".onnx").write_text("user data")
    with pytest.raises(YolonsaError, match="did not write it"):
        export(ExportConfig(model=weights))
    assert weights.with_suffix(".onnx").read_text() == "user data"
    for _ in range(2):
        export(ExportConfig(model=weights, format="openvino", imgsz=100))
    assert list_file_names(weights.parent) == ["best.onnx", "best.pt", "best_100_openvino_model"]


@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
def test_export_of_another_shape_is_never_overwritten(weights, block_dataset, tmp_path, format_name):
    (tmp_path / "wide").mkdir()
    shutil.copy(block_dataset / "photos/val/images/0.png", tmp_path / "wide")
    keys, suffix = {"model": weights, "format": format_name, "imgsz": 128}, FORMATS[format_name].suffix
    wide_path = export(ExportConfig(**keys, target=tmp_path / "wide")).path
    square_paths = [export(ExportConfig(**keys)).path for _ in range(2)]
    assert [wide_path.name, *square_paths] == [f"best_128{suffix}", *[tmp_path / f"best_128_128x128{suffix}"] * 2]
    assert [load_export_backend(path).fixed_shape for path in (wide_path, square_paths[0])] == [(96, 128), (128, 128)]


@pytest.mark.parametrize("keys", [{}, pytest.param({"nms": True}, marks=pytest.mark.slow)])
def test_val_loads_an_ultralytics_export(weights, block_dataset, keys):
    path = YOLO(weights).export(format="onnx", batch=2, **keys)
    assert val(ValConfig(model=path, data=block_dataset / "data.yaml")).target.ap50 > 95
    with pytest.raises(YolonsaError, match="up to imgsz=64"):
        val(ValConfig(model=path, data=block_dataset / "data.yaml", imgsz=128))


@pytest.mark.parametrize("name", ["best.torchscript", "best.TorchScript"])
def test_torchscript_model_is_rejected(block_dataset, tmp_path, name):
    (tmp_path / name).write_bytes(b"never opened")
    with pytest.raises(YolonsaError, match="format=onnx"):
        val(ValConfig(model=tmp_path / name, data=block_dataset / "data.yaml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": "onxx"}, "Did you mean 'onnx'"),
        ({"format": "torchscript"}, "Use format=onnx"),
        ({"format": "darknet", "int8": True}, "int8=True is not supported"),
        ({"format": "darknet"}, "only for yolov4"),
        ({"format": "ncnn", "nms": True}, "nms=True is not supported"),
        ({"format": "darknet", "quantize": 16}, "quantize=16 is not supported"),
        ({"conf": 0.4}, "Add nms=True"),
        ({"int8": True, "quantize": "fp16"}, "contradicts"),
        ({"imgsz": "64,64,3"}, "height,width"),
        ({"opset": 99}, "Try without opset=99"),
        ({"format": "edgetpu"}, "downloads"),
        ({"format": "rdk"}, "downloads"),
        ({"format": "coreml"}, "requires coremltools"),
        ({"format": "openvino"}, r"pip install 'yolonsa\[openvino\]'"),
    ],
)
def test_unsupported_export_raises_and_leaves_no_file(weights, monkeypatch, overrides, message):
    for module in ("openvino", "coremltools"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(YolonsaError, match=message):
        export(ExportConfig(model=weights, **overrides))
    assert list_file_names(weights.parent) == ["best.pt"]


@pytest.mark.slow
def test_no_telemetry(weights, block_dataset, tmp_path):
    """An audit hook exits before any connection. Telemetry would also write an identifier to the home directory."""
    script = f"""
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(3))
from yolonsa.config import ExportConfig
from yolonsa.engine.export import export
for name in ("onnx", "openvino"):
    export(ExportConfig(model={str(weights)!r}, format=name, int8=True, target={str(block_dataset / "photos")!r}))
"""
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "YOLO_CONFIG_DIR": str(tmp_path), "PATH": os.environ["PATH"]}
    environment |= {"OMP_NUM_THREADS": "1", "YOLONSA_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert [path for path in home.rglob("*") if path.is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["onnx", "openvino"])
@pytest.mark.parametrize("model", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml", "yolo-mnv3s", *zoo.NAMES])
def test_every_detector_exports(tmp_path, model, format_name):
    torch.manual_seed(0)
    build_detector(model, ["a", "b"], False).save(tmp_path / "best.pt", 128)
    dynamic = model.startswith(("yolo", "fcos"))
    assert export(ExportConfig(model=tmp_path / "best.pt", format=format_name, dynamic=dynamic)).error <= 1e-3


@pytest.mark.slow
def test_darknet_files_are_verified_and_never_overwritten(tmp_path):
    build_detector("yolov4", ["a"], False).save(tmp_path / "best.pt", 64)
    config = ExportConfig(model=tmp_path / "best.pt", format="darknet")
    assert export(config).error == 0
    assert list_file_names(tmp_path) == ["best.cfg", "best.names", "best.pt", "best.weights"]
    with pytest.raises(YolonsaError, match="exists"):
        export(config)


def test_static_input_fits_typical_images_and_downscales_others(weights, block_dataset, tmp_path):
    (tmp_path / "wide").mkdir()
    for index, image_index in enumerate([0] * 19 + [1]):  # one portrait image does not make the input square
        shutil.copy(block_dataset / f"photos/val/images/{image_index}.png", tmp_path / "wide" / f"{index}.png")
    result = export(ExportConfig(model=weights, imgsz=128, target=tmp_path / "wide"))
    assert (result.canvas, result.scores) == ((96, 128), {})
    portrait_frame = Frame(0, read_image(str(block_dataset / "photos/val/images/1.png"), 128))
    [(frame, _)] = detect_objects(load_export_backend(result.path), [portrait_frame])
    assert frame.image.shape == (96, 60, 3)


def test_other_formats_use_the_ultralytics_exporter(weights, monkeypatch):
    monkeypatch.delitem(FORMATS, "onnx")  # an Ultralytics format whose libraries are installed
    result = export(ExportConfig(model=weights.rename(weights.with_name("v1.2.pt")), format="onnx"))
    assert result.error is None and list_file_names(weights.parent) == ["v1.2.onnx", "v1.2.pt"]
    assert load_export_backend(result.path).names == ["red", "blé"]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"batch": 4, "imgsz": "64,90", "opset": 13, "quantize": 16}, "best_64x96_batch4_opset13_fp16.onnx"),
        ({"nms": True, "dynamic": True, "quantize": "fp16"}, "best_dynamic_nms_fp16.onnx"),
        ({"nms": True, "batch": 2, "quantize": 16, "format": "openvino"}, "best_batch2_nms_fp16_openvino_model"),
        pytest.param({"nms": True, "batch": 2, "quantize": 8}, "best_batch2_nms_int8.onnx", marks=pytest.mark.slow),
        pytest.param(
            {"nms": True, "dynamic": True, "int8": True, "format": "openvino"},
            "best_dynamic_nms_int8_openvino_model",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_export_options_open_in_val_predict_and_ultralytics(weights, block_dataset, keys, name):
    result = export(ExportConfig(model=weights, data=block_dataset / "data.yaml", **keys))
    score, image = result.scores["export"], block_dataset / "photos/val/images/2.png"
    assert result.path.name == name and score.ap50 > 75
    assert val(ValConfig(model=result.path, data=block_dataset / "data.yaml")).target == score
    predictor = yolonsa.Predictor(result.path, conf="auto")
    assert predictor.thresholds == result.thresholds and predictor(image).counts == {"red": 1, "blé": 1}
    assert predictor(np.full((64, 64, 3), 125, np.uint8)).counts == {}
    [prediction] = YOLO(result.path).predict(image, conf=0.5, imgsz=64, verbose=False)
    assert sorted(prediction.names[int(index)] for index in prediction.boxes.cls) == ["blé", "red"]
    if "opset" in keys:
        model = onnx.load(result.path)
        assert model.opset_import[0].version == 13
        assert [side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim] == [4, 3, 64, 96]
        assert {tensor.data_type for tensor in model.graph.initializer if tensor.dims[2:] == [3, 3]} == {
            onnx.TensorProto.FLOAT16
        }


@pytest.mark.slow
def test_embedded_nms_equals_predictor_and_other_options_get_another_file(weights, block_dataset):
    keys, image = {"conf": {"red": 0.02, "blé": 0.5}, "iou": 0.9}, block_dataset / "photos/val/images/2.png"
    paths = [export(ExportConfig(model=weights, nms=True, **options)).path for options in (keys, {}, keys)]
    assert [path.name for path in paths] == ["best_nms.onnx", "best_nms_v2.onnx", "best_nms.onnx"]
    [expected] = yolonsa.Predictor(export(ExportConfig(model=weights)).path, **keys)(image)
    predictor = yolonsa.Predictor(paths[0], conf=keys["conf"])
    [actual] = predictor(image)
    assert actual.names == expected.names and len(actual.names) > 2
    assert np.array(actual.boxes) == pytest.approx(np.array(expected.boxes), abs=0.02)
    for overrides, message in [({"conf": 0.1}, "below the conf=0.5"), ({"iou": 0.5}, "has no effect")]:
        with pytest.raises(YolonsaError, match=message):
            predictor(image, **overrides)


def test_incorrect_embedded_nms_fails_verification(weights, monkeypatch):
    forward = postprocessing.DetectionSelector.forward

    def forward_with_other_iou(selector, candidates):
        selector.settings = replace(selector.settings, iou=0.5)
        return forward(selector, candidates)

    monkeypatch.setattr(postprocessing.DetectionSelector, "forward", forward_with_other_iou)
    with pytest.raises(YolonsaError, match="differs from PyTorch"):
        export(ExportConfig(model=weights, nms=True))


def test_thresholds_come_from_target_val_or_else_from_weights(weights, block_dataset, tmp_path):
    def read_thresholds(**keys):
        path = export(ExportConfig(model=weights, **keys)).path
        properties = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        return json.loads(properties.get("thresholds", "null")), properties.get("thresholds_origin")

    (tmp_path / "site").mkdir()
    shutil.copy(block_dataset / "photos/val/images/0.png", tmp_path / "site")
    assert read_thresholds(data=block_dataset / "data.yaml", target=tmp_path / "site") == (None, None)
    detector, imgsz = load_detector(weights)
    detector.thresholds, detector.thresholds_origin = {"red": 0.002, "blé": 0.999}, "earlier run"
    detector.save(weights, imgsz)
    assert read_thresholds() == (detector.thresholds, "earlier run")
    thresholds, origin = read_thresholds(data=block_dataset / "data.yaml")
    score = val(ValConfig(model=weights.with_suffix(".onnx"), data=block_dataset / "data.yaml")).target
    assert thresholds == score.suggest_thresholds(detector.names) != detector.thresholds
    assert origin == "maximum F1 of this export on 9 target val images"


def test_nms_free_head_matches_ultralytics(tiny_model, block_dataset, tmp_path):
    (tmp_path / "end2end.yaml").write_text(tiny_model.read_text() + "end2end: true\n")
    torch.manual_seed(0)
    detector = build_detector(str(tmp_path / "end2end.yaml"), ["red", "blé"], False).train()
    for _ in range(60):  # sets the normalisation statistics, without which all scores are tied
        detector(torch.rand(2, 3, 64, 64))
    detector.thresholds = {"red": 0.5, "blé": 0.5}
    detector.save(tmp_path / "best.pt", 64)
    result = export(ExportConfig(model=tmp_path / "best.pt", nms=False, max_det=20))
    assert (result.path.name, result.thresholds) == ("best_end2end.onnx", {})
    image, keys = read_image(str(block_dataset / "photos/val/images/2.png"), 64), {"conf": 0, "verbose": False}
    expected = YOLO(tmp_path / "best.pt").predict(image, nms=False, max_det=20, **keys)[0].boxes
    assert torch.allclose(YOLO(result.path).predict(image, **keys)[0].boxes.data, expected.data, atol=1e-2)
    [prediction] = yolonsa.Predictor(result.path, conf=0)(image)
    assert np.array(prediction.boxes) == pytest.approx(expected.xyxy.numpy(), abs=0.02) and len(expected) == 20
