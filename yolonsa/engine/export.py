"""`yolonsa export`: write a model for deployment, and keep it only if its output matches PyTorch's."""

import logging
import shlex

from yolonsa.config import ExportConfig
from yolonsa.detectors.loading import load_detector
from yolonsa.detectors.ultralytics_adapter import remove_one_to_many_branch
from yolonsa.engine.exporting.formats import GRAPH_FORMAT_NAMES, GraphFormat, get_export_format
from yolonsa.engine.exporting.options import resolve_export_options
from yolonsa.engine.exporting.runner import ExportResult, export_external_format, export_graph_format
from yolonsa.engine.inference.backends import is_export, resolve_model_path
from yolonsa.errors import YolonsaError

__all__ = ["ExportResult", "export"]

logger = logging.getLogger(__name__)


def export(config: ExportConfig) -> ExportResult:
    """Export `config.model` to `config.format`, in the directory of the weights, and log a summary."""
    export_format, weights_path = get_export_format(config.format), resolve_model_path(config.model)
    if (config.int8 or config.quantize == 8) and not isinstance(export_format, GraphFormat):
        key = "int8=True" if config.int8 else "quantize=8"
        raise YolonsaError(f"{key} is not supported for format={config.format}. Use {GRAPH_FORMAT_NAMES}.")
    if is_export(weights_path):
        raise YolonsaError(f"model={weights_path} is already an export. Pass the .pt file.")
    detector, trained_imgsz = load_detector(weights_path)
    if config.tile != "auto":
        detector.tile = detector.source_tile = config.tile or None
    options = resolve_export_options(config, detector, trained_imgsz)
    base_path = weights_path.with_name(options.format_stem(weights_path.stem, trained_imgsz))
    if isinstance(export_format, GraphFormat):
        if options.is_nms_free:
            remove_one_to_many_branch(detector.head)
            detector.thresholds = {}  # they were selected for the scores of the removed branch
        result = export_graph_format(export_format, config, detector, options, base_path)
    else:
        result = export_external_format(export_format, config, detector, options, base_path)
    _log_summary(result, config)
    return result


def _log_summary(result: ExportResult, config: ExportConfig) -> None:
    logger.info("Exported %s", result.path)
    if result.error is None:
        logger.info("Not verified against PyTorch: yolonsa has no inference backend for format=%s.", config.format)
        return
    has_data, latency = bool(config.data or config.target), result.milliseconds
    is_int8 = "float" in latency
    if result.canvas:
        has_shape = has_data or isinstance(config.imgsz, tuple)
        hint = "" if has_shape else " Pass data= or target= to match the aspect ratio of your images."
        logger.info(f"Input: height {result.canvas[0]}, width {result.canvas[1]}.{hint}")
    logger.info(f"Maximum error against PyTorch{', before quantisation' if is_int8 else ''}: {result.error:.1e}.")
    if latency:
        logger.info(f"CPU latency: {latency['export']:.1f} ms/image (PyTorch: {latency['pytorch']:.1f}).")
    if is_int8:
        logger.info(f"INT8 runs at {latency['float'] / latency['export']:.2f}x the speed of the float export.")
    if result.scores:
        score, baseline = result.scores["export"], result.scores["pytorch"]
        logger.info(
            f"On {score.images:,} {result.domain} val images ({score.metric}{', drawn data' if result.drawn else ''}): "
            f"AP50 {score.ap50:.1f} ({score.ap50 - baseline.ap50:+z.1f} from PyTorch), "
            f"AP50-95 {score.ap50_95:.1f} ({score.ap50_95 - baseline.ap50_95:+z.1f})."
        )
    elif has_data:
        logger.info("Accuracy is not measured: there are no labelled val images.")
    if result.thresholds:
        values = ",".join(f"{name}:{conf}" for name, conf in result.thresholds.items())
        logger.info("Suggested thresholds, from the %s: %s", result.thresholds_origin, shlex.quote(f"conf={values}"))
    else:
        logger.info("No thresholds are suggested: they require correct detections on labelled target val images.")
