"""The Darknet format: the .weights, .cfg and .names files of a YOLOv4."""

from pathlib import Path

from yolonsa.config import ExportConfig
from yolonsa.detectors.architectures.darknet import read_darknet, write_darknet
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.exporting.options import ExportOptions
from yolonsa.engine.exporting.verification import create_probe_images, verify_outputs
from yolonsa.engine.inference.predictor import create_torch_backend
from yolonsa.errors import YolonsaError


def export_darknet(
    config: ExportConfig, detector: Detector, options: ExportOptions, base_path: Path
) -> tuple[list[Path], float]:
    """Implement `ExternalFormat.write`. The files are verified by loading them back into PyTorch."""
    for key in [
        *options.arguments.keys() - {"dynamic", "conf", "iou", "max_det"},
        *(["imgsz"] if options.shape else []),
    ]:
        raise YolonsaError(f"{key}={getattr(config, key)} is not supported for format=darknet. Use format=onnx.")
    weights_path, imgsz = Path(f"{base_path}.weights"), options.imgsz
    write_darknet(detector, weights_path, imgsz)
    reference = create_torch_backend(detector, imgsz, amp=False)
    reloaded = create_torch_backend(read_darknet(weights_path, detector.names), imgsz, amp=False)
    error = verify_outputs(reference, reloaded, [create_probe_images(1, 128, 128)])
    return [weights_path, *(path for path in base_path.parent.iterdir() if path != weights_path)], error
