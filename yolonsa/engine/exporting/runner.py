"""The steps of an export: write, verify, quantise, evaluate and publish."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yolonsa.config import ExportConfig
from yolonsa.datasets.loading.tiling import sample_tile_paths
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.exporting.formats import ExternalFormat, GraphFormat
from yolonsa.engine.exporting.graph_builder import GraphBuilder
from yolonsa.engine.exporting.options import ExportOptions
from yolonsa.engine.exporting.postprocessing import Postprocessing
from yolonsa.engine.exporting.quantisation import CalibrationDataset
from yolonsa.engine.exporting.sample_data import SampleData, compute_input_shape, load_sample_data
from yolonsa.engine.exporting.staging import open_staging_directory, publish_export, suppress_converter_warnings
from yolonsa.engine.exporting.verification import create_probe_images, measure_latency
from yolonsa.engine.exporting.wrapper import ExportWrapper, build_export_metadata
from yolonsa.engine.inference.backends import load_export_backend, load_export_metadata
from yolonsa.engine.inference.predictor import create_torch_backend, evaluate_backend
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.scorer import Score

INTERFACE_METADATA_KEYS = ("imgsz", "long_side", "args", "names", "tile")  # a calling program relies on them


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`.

    Attributes:
        path: The exported file or directory.
        error: The maximum error against PyTorch, before any INT8 quantisation. None if the format is not verified.
        canvas: The input height and width of a static export.
        scores: The scores of "pytorch" and "export", if there are labelled val images.
        milliseconds: The CPU latency of "pytorch", "export" and, for INT8, "float".
        domain: The domain of the val images.
        drawn: Whether the data file sets `drawn: true`.
        thresholds: The suggested `conf` by class name, as in the metadata. It may be empty.
        thresholds_origin: The images and the model on which they were selected.
    """

    path: Path
    error: float | None = None
    canvas: tuple[int, int] | None = None
    scores: dict[str, Score] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)
    domain: str | None = None
    drawn: bool = False
    thresholds: dict[str, float] = field(default_factory=dict)
    thresholds_origin: str = ""


def export_graph_format(
    export_format: GraphFormat, config: ExportConfig, detector: Detector, options: ExportOptions, base_path: Path
) -> ExportResult:
    """Export to a format that has an inference backend. Only a yolonsa export with equal options is overwritten.

    Args:
        export_format: The entry of `FORMATS`.
        config: The export settings.
        detector: The model.
        options: `config`, resolved for `detector`.
        base_path: The output path without suffix.

    Returns:
        The output path, with the measured error, scores, latency and thresholds.
    """
    is_int8, stride, postprocessing = options.arguments.get("quantize") == 8, detector.stride, options.postprocessing
    samples = load_sample_data(config, detector.names, is_int8)
    shape_images = [] if config.dynamic or detector.tile else samples.deployment_images
    height, width = options.shape or compute_input_shape(shape_images, options.imgsz, stride)
    metadata = build_export_metadata(detector, options, (height, width))
    path = _select_output_path(base_path, export_format.suffix, metadata)
    probes = [create_probe_images(config.batch, height, width)]
    if config.dynamic:
        probes.append(create_probe_images(config.batch + 1, max(height - stride, 2 * stride), width + stride))
    reference = create_torch_backend(detector, options.imgsz, amp=False)
    backends = {"pytorch": postprocessing.create_reference_backend(reference) if postprocessing else reference}
    with open_staging_directory(path.parent, config) as staging_directory:
        builder = GraphBuilder(export_format, metadata, probes, staging_directory)
        staged_path, error = builder.build_graph(ExportWrapper(detector), reference, postprocessing)
        backends["export"] = load_export_backend(staged_path)
        if is_int8:
            float_path, staged_path = staged_path, staging_directory / f"int8{export_format.suffix}"
            calibration_paths = sample_tile_paths(samples.calibration_images, detector.tile)
            calibration_images = CalibrationDataset(backends["export"], calibration_paths, config.batch)
            with suppress_converter_warnings():
                export_format.quantise(float_path, calibration_images, staged_path)
            backends |= {"float": backends["export"], "export": load_export_backend(staged_path)}
            if not backends["export"].candidates(probes[0]).isfinite().all():
                raise ValueError("its output is not finite")
        evaluated_names = ("pytorch", "export") if samples.val_records else ()
        scores = {
            name: evaluate_backend(backends[name].select_domain(samples.val_domain), samples.val_records).score
            for name in evaluated_names
        }
        thresholds, origin = _select_thresholds(detector, samples, scores.get("export"), postprocessing)
        if thresholds:
            metadata |= {"thresholds": thresholds, "thresholds_origin": origin}
            export_format.write_metadata(staged_path, metadata)
        latency = measure_latency(backends, probes[0])
        publish_export(staged_path, path)
    canvas = backends["export"].fixed_shape
    return ExportResult(path, error, canvas, scores, latency, samples.val_domain, samples.drawn, thresholds, origin)


def _select_thresholds(
    detector: Detector, samples: SampleData, score: Score | None, postprocessing: Postprocessing | None
) -> tuple[dict[str, float], str]:
    """Return the suggested thresholds and their origin. The source's are used only if nothing describes a target."""
    thresholds, origin = detector.thresholds, detector.thresholds_origin
    if score and (samples.val_domain == "target" or not (samples.has_target or thresholds)):
        thresholds = score.suggest_thresholds(detector.names)
        origin = f"maximum F1 of this export on {score.images:,} {samples.val_domain} val images"
    if thresholds and postprocessing:  # the export outputs nothing below its embedded thresholds
        pairs = zip(detector.names, postprocessing.conf, strict=True)
        thresholds = {name: max(thresholds[name], embedded_conf) for name, embedded_conf in pairs}
    return thresholds, origin if thresholds else ""


def _select_output_path(base_path: Path, suffix: str, metadata: dict[str, Any]) -> Path:
    """Return the first path that is unused or holds an export with the same options.

    The first is BASE + `suffix`. The next ones add HEIGHTxWIDTH if the shape differs, or else a number.
    """
    stem, (height, width), number = str(base_path), metadata["imgsz"], 1
    while (path := Path(stem + suffix)).exists():
        stored_metadata = load_export_metadata(path)
        if "yolonsa_format" not in stored_metadata:
            raise YolonsaError(f"{path} exists, and yolonsa did not write it. Move or rename it.")
        if all(stored_metadata.get(key) == metadata[key] for key in INTERFACE_METADATA_KEYS):
            break
        if stem == str(base_path) and stored_metadata["imgsz"] != metadata["imgsz"]:
            stem = f"{base_path}_{height}x{width}"
        else:
            number += 1
            stem = f"{base_path}_v{number}"
    return path


def export_external_format(
    export_format: ExternalFormat, config: ExportConfig, detector: Detector, options: ExportOptions, base_path: Path
) -> ExportResult:
    """Export to a format that only another program runs. No file is overwritten.

    The arguments are those of `export_graph_format`.
    """
    with open_staging_directory(base_path.parent, config) as staging_directory:
        with suppress_converter_warnings():
            staged_paths, error = export_format.write(config, detector, options, staging_directory / base_path.name)
        paths = [base_path.with_name(staged_path.name) for staged_path in staged_paths]
        for path in filter(Path.exists, paths):
            raise YolonsaError(f"{path} exists. Move or rename it.")
        for staged_path, path in zip(staged_paths, paths, strict=True):
            publish_export(staged_path, path)
    return ExportResult(paths[0], error)
