"""The input, output and metadata of a traced export, which follow the Ultralytics layout."""

from typing import Any

from torch import Tensor, nn

from yolonsa.detectors.protocol import Detector
from yolonsa.engine.acceleration.conv_bn_fusion import fuse_conv_bn
from yolonsa.engine.exporting.options import ExportOptions
from yolonsa.engine.inference.backends import EXPORT_FORMAT_VERSION

INPUT_NAME, OUTPUT_NAME = "images", "output0"


class ExportWrapper(nn.Module):
    """A fused copy of a detector in eval mode, with a single output tensor."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = fuse_conv_bn(detector)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        """Map (B, 3, H, W) RGB images in [0, 1] to (B, 4 + classes, N) candidates."""
        return self.detector.candidates(self.detector(images))


def build_export_metadata(detector: Detector, options: ExportOptions, input_shape: tuple[int, int]) -> dict[str, Any]:
    """Build the metadata that `load_export_backend` and Ultralytics read.

    Args:
        detector: Provides the class names, the stride and the intensity ranges.
        options: The options of the export.
        input_shape: The height and width of the tracing input.

    Returns:
        Values that are all Python literals.
    """
    return {
        "task": "detect",
        "names": dict(enumerate(detector.names)),
        "stride": detector.stride,
        "batch": options.arguments.get("batch", 1),
        "channels": 3,
        "imgsz": list(input_shape),
        "args": options.arguments,
        "end2end": options.is_nms_free,
        "long_side": options.imgsz,
        "intensity_ranges": detector.intensity_ranges,
        "tile": detector.tile,
        "source_tile": detector.source_tile,
        "yolonsa_format": EXPORT_FORMAT_VERSION,
    }
