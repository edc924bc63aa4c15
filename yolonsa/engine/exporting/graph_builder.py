"""Writes a traced export in a staging directory, and verifies each of its parts against PyTorch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolonsa.engine.exporting.formats import GraphFormat
from yolonsa.engine.exporting.postprocessing import DetectionSelector, Postprocessing
from yolonsa.engine.exporting.staging import suppress_converter_warnings
from yolonsa.engine.exporting.verification import (
    FP16_TOLERANCE,
    TOLERANCE,
    create_probe_candidates,
    validate_errors,
    verify_outputs,
)
from yolonsa.engine.inference.backends import convert_to_candidates, load_export_backend, load_forward_function
from yolonsa.engine.inference.predictor import InferenceBackend


@dataclass(frozen=True)
class GraphBuilder:
    """Builds the FP32 or FP16 graph of one export.

    Attributes:
        export_format: The entry of `FORMATS`.
        metadata: The metadata of the export.
        probes: (B, 3, H, W) inputs, the first of which has the export's shape.
        directory: The staging directory.
    """

    export_format: GraphFormat
    metadata: dict[str, Any]
    probes: list[Tensor]
    directory: Path

    def build_graph(
        self, model: nn.Module, reference: InferenceBackend, postprocessing: Postprocessing | None
    ) -> tuple[Path, float]:
        """Write and verify the export.

        The probes contain no object, so an export with embedded NMS would output no detection to compare. The network
        and the postprocessing are therefore each verified alone, and then their composition.

        Args:
            model: Maps images to candidates.
            reference: The same in PyTorch.
            postprocessing: How the export selects final detections, if it does.

        Returns:
            The path of the export, and the maximum error.
        """
        arguments = self.metadata["args"]
        tolerance = FP16_TOLERANCE if arguments.get("quantize") == 16 else TOLERANCE
        network_arguments = {key: value for key, value in arguments.items() if key != "nms"}
        path = self._write_graph("network", model, self.probes[0], network_arguments)
        network = load_export_backend(path)
        error = verify_outputs(reference, network, self.probes, tolerance)
        if not postprocessing:
            return path, error
        selector_error = self._verify_selector(postprocessing, reference)
        model = nn.Sequential(model, DetectionSelector(postprocessing)).eval()
        path = self._write_graph("detector", model, self.probes[0], arguments)
        backends, errors = (postprocessing.create_reference_backend(network), load_export_backend(path)), []
        for probe in self.probes:  # by score alone, because runtimes order the boxes of tied scores differently
            expected, actual = (backend.candidates(probe)[:, 4:].amax(1) for backend in backends)
            errors.append(float((expected - actual).abs().max()))
        return path, max(error, selector_error, validate_errors(errors, tolerance))

    def _verify_selector(self, postprocessing: Postprocessing, reference: InferenceBackend) -> float:
        class_count, size = len(reference.names), reference.imgsz
        candidates = create_probe_candidates(class_count, size)
        arguments = self.metadata["args"] | {"dynamic": False, "quantize": None}
        path = self._write_graph("selector", DetectionSelector(postprocessing), candidates, arguments)
        actual = convert_to_candidates(load_forward_function(path)(candidates), class_count)
        identity = replace(reference, candidates=lambda candidates: candidates)
        errors = (postprocessing.create_reference_backend(identity).candidates(candidates) - actual).abs()
        return validate_errors([float(errors[:, :4].max()) / size, float(errors[:, 4:].max())])

    def _write_graph(self, name: str, model: nn.Module, probe: Tensor, arguments: dict[str, Any]) -> Path:
        path, fp16_path = (self.directory / f"{stem}{self.export_format.suffix}" for stem in (name, f"{name}_fp16"))
        metadata = self.metadata | {"args": arguments, "end2end": arguments.get("nms") is False}
        with suppress_converter_warnings(), torch.no_grad():
            # The tracing input differs from the probe, so that verification detects values frozen by the tracer.
            self.export_format.write(model, probe.flip(-2, -1), metadata, path)
            if arguments.get("quantize") != 16:
                return path
            self.export_format.convert_to_fp16(path, fp16_path)
        return fp16_path
