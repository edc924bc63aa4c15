"""The keys of `export`, resolved against the model."""

from dataclasses import dataclass
from typing import Any

from yolonsa.config import ExportConfig
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.ultralytics_adapter import get_head_branches
from yolonsa.detectors.yolo.detector import YoloDetector
from yolonsa.engine.exporting.postprocessing import Postprocessing
from yolonsa.engine.inference.class_filter import resolve_thresholds
from yolonsa.errors import YolonsaError


@dataclass(frozen=True)
class ExportOptions:
    """The options that distinguish the exports of one model.

    Attributes:
        imgsz: The long side to which images are resized.
        shape: The height and width of `imgsz=h,w`, rounded up to the stride. None for a single size.
        postprocessing: How the export selects final detections. None if it outputs candidates.
        arguments: The other keys that differ from their defaults, and `dynamic`, under Ultralytics' names.
    """

    imgsz: int
    shape: tuple[int, int] | None
    postprocessing: Postprocessing | None
    arguments: dict[str, Any]

    @property
    def is_nms_free(self) -> bool:
        """Whether the export uses the one-to-one branch of the head."""
        return self.arguments.get("nms") is False

    def format_stem(self, weights_stem: str, trained_imgsz: int) -> str:
        """Return the output's name without suffix, such as best_320_dynamic_int8."""
        arguments = self.arguments
        tags = {
            "x".join(map(str, self.shape or [self.imgsz])): self.shape or self.imgsz != trained_imgsz,
            "dynamic": arguments["dynamic"],
            f"batch{arguments.get('batch')}": "batch" in arguments,
            f"opset{arguments.get('opset')}": "opset" in arguments,
            "end2end" if self.is_nms_free else "nms": "nms" in arguments,
            "int8" if arguments.get("quantize") == 8 else "fp16": "quantize" in arguments,
        }
        return "_".join([weights_stem, *(tag for tag, is_enabled in tags.items() if is_enabled)])


def resolve_export_options(config: ExportConfig, detector: Detector, trained_imgsz: int) -> ExportOptions:
    """Resolve `config` for `detector`. As in Ultralytics, `nms=False` changes nothing without an NMS-free head."""
    imgsz, shape, stride = config.imgsz or trained_imgsz, None, detector.stride
    if isinstance(imgsz, tuple):
        height, width = (max(side + -side % stride, 2 * stride) for side in imgsz)
        imgsz, shape = max(height, width), (height, width)
    if config.int8 and config.quantize not in (None, 8):
        raise YolonsaError(f"int8=True contradicts quantize={config.quantize}. Keep one.")
    has_nms_free_head = isinstance(detector, YoloDetector) and "one" in get_head_branches(detector.head)
    values: dict[str, Any] = {
        "batch": config.batch if config.batch > 1 else None,
        "opset": config.opset,
        "quantize": 8 if config.int8 else config.quantize if config.quantize != 32 else None,
        "nms": config.nms if config.nms or has_nms_free_head else None,
    }
    postprocessing = None
    if config.nms:
        conf = resolve_thresholds(config.conf, detector.names, detector.thresholds)
        postprocessing = Postprocessing(conf, config.iou, config.max_det)
        values |= {"conf": conf if len(set(conf)) > 1 else conf[0], "iou": config.iou, "max_det": config.max_det}
    elif values["nms"] is False:
        postprocessing = Postprocessing([0.0] * len(detector.names), None, config.max_det)
        values["max_det"] = config.max_det
    for key in sorted(config.model_fields_set & {"conf", "iou", "max_det"} - values.keys()):
        raise YolonsaError(f"{key}= applies to embedded NMS. Add nms=True, or remove {key}=.")
    arguments = {"dynamic": config.dynamic} | {key: value for key, value in values.items() if value is not None}
    return ExportOptions(imgsz, shape, postprocessing, arguments)
