"""The pass-through to the Ultralytics exporter, for TensorRT, CoreML, LiteRT, NCNN and its other formats."""

from pathlib import Path

from yolonsa.config import ExportConfig
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.ultralytics_adapter import export_network, list_export_arguments
from yolonsa.detectors.yolo.detector import YoloDetector
from yolonsa.engine.exporting.options import ExportOptions
from yolonsa.errors import YolonsaError

# Ultralytics downloads datasets or compilers for these formats, and has no option that prevents it.
FORMATS_WITH_DOWNLOADS = frozenset(
    {"axelera", "axera", "deepx", "edgetpu", "hailo", "imx", "nxp", "pb", "qnn", "rdk", "saved_model", "xilinx"}
)


def export_with_ultralytics(
    config: ExportConfig, detector: Detector, options: ExportOptions, base_path: Path
) -> tuple[list[Path], None]:
    """Implement `ExternalFormat.write` for an Ultralytics model. The output is not verified."""
    name = config.format.lower()
    if not isinstance(detector, YoloDetector):
        raise YolonsaError(f"format={name} is only for Ultralytics models. Use format=onnx or format=openvino.")
    if name in FORMATS_WITH_DOWNLOADS:
        raise YolonsaError(
            f"format={name} downloads data or tools, which yolonsa does not do. "
            f"Ultralytics loads these weights, so run: yolo export model={config.model} format={name}"
        )
    # The exporter drops nms=True with only a warning, and raises for its other unsupported keys.
    if config.nms and "nms" not in list_export_arguments(name):
        raise YolonsaError(f"nms=True is not supported for format={name}. Remove it, or use format=onnx.")
    if isinstance(options.arguments.get("conf"), list):
        raise YolonsaError(f"format={name} embeds one conf= for all classes. Pass a number, or use format=onnx.")
    imgsz = list(options.shape) if options.shape else options.imgsz
    arguments = {"format": name, "imgsz": imgsz, "device": config.device, "batch": 1} | options.arguments
    return [export_network(detector.network, Path(f"{base_path}.pt"), arguments)], None
