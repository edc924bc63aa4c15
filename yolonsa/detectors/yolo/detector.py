"""Any Ultralytics YOLO detection model, behind the detector protocol."""

from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from yolonsa.boxes import Boxes
from yolonsa.detectors import ultralytics_adapter as adapter
from yolonsa.detectors.geometry import cell_centres
from yolonsa.detectors.protocol import Detector, Maps, Outputs, Part
from yolonsa.detectors.yolo.batch_norm_eps import convert_to_stored_eps
from yolonsa.detectors.yolo.loss import (
    compute_yolo_loss,
    create_anchor_points,
    create_dfl_bias,
    decode_boxes,
    decode_candidates,
    decode_dfl,
)
from yolonsa.detectors.yolo.sparse_towers import run_tower_at_cells
from yolonsa.detectors.yolo.transfer import list_class_layers
from yolonsa.files import write_atomically

FORMAT = 1


class YoloDetector(Detector):
    """An Ultralytics detection network with this package's loss and decoding.

    Args:
        network: The network, which becomes a submodule.
        names: The class names.
        untrained_neck: Whether the neck is randomly initialised.
    """

    replayable = learns_soft_labels = True

    def __init__(self, network: adapter.DetectionModel, names: list[str], untrained_neck: bool = False) -> None:
        super().__init__(names)
        self.network, self.untrained_neck = network, untrained_neck
        self.level_strides: list[float] = network.stride.tolist()
        self.stride = max(32, int(max(self.level_strides)))
        self.progress = 0.0

    @property
    def head(self) -> nn.Module:
        """The last layer of the network."""
        return self.network.model[-1]

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Split the layers as the architecture file does. The head is the last layer."""
        backbone, neck, head = adapter.split_layers(self.network)
        return {"backbone": backbone, "neck": neck, "head": head}

    def forward(self, images: Tensor) -> Outputs:
        """Return each level's features, and each branch's (B, 4 * bins, N) sides and (B, classes, N) logits."""
        features = adapter.compute_head_inputs(self.network, images)
        tensors = {f"features{level}": feature for level, feature in enumerate(features)}
        for name, branch in adapter.get_head_branches(self.head).items():
            inputs = features if name == "many" else [feature.detach() for feature in features]
            for output, towers in (("sides", branch.box_towers), ("logits", branch.class_towers)):
                # Concatenated in cell-major order, which is the memory layout of channels-last maps.
                levels = [tower(maps).flatten(2).transpose(1, 2) for tower, maps in zip(towers, inputs, strict=True)]
                tensors[f"{name}_{output}"] = torch.cat(levels, 1).transpose(1, 2)
        return Outputs(tensors, (images.shape[2], images.shape[3]))

    def list_layers(self) -> list[nn.Module]:
        """Return the layers as the architecture file numbers them."""
        return list(self.network.model)

    def list_class_layers(self) -> list[nn.Module]:
        """Return the last layer of each class tower."""
        return list_class_layers(self.network)

    def set_progress(self, fraction: float) -> None:
        """Store the `fraction` that schedules the loss weights of a two-branch head."""
        self.progress = fraction

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the terms `box`, `class` and `sides` of `compute_yolo_loss`, weighted over the head's branches."""

        def compute_branch_loss(name: str) -> dict[str, Tensor]:
            return compute_yolo_loss(
                *self._get_branch_outputs(outputs, name), self.level_strides, outputs.size, targets, name == "one"
            )

        many_terms = compute_branch_loss("many")
        if "one_sides" not in outputs.tensors:
            return many_terms
        many_weight, one_terms = 0.8 - 0.7 * self.progress, compute_branch_loss("one")  # Ultralytics' schedule
        return {term: many_weight * many_terms[term] + (1 - many_weight) * one_terms[term] for term in many_terms}

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, N) candidates, one per cell."""
        # As in Ultralytics' default prediction, the one-to-one branch is used only if fusion removed the other.
        return decode_candidates(
            *self._get_branch_outputs(outputs, "many" if "many_sides" in outputs.tensors else "one")
        )

    def predict_candidates(self, images: Tensor, min_conf: float) -> Tensor:
        """On a CPU, run only the branch that `candidates` decodes, and its box towers only above `min_conf`."""
        if not images.is_cpu:
            return super().predict_candidates(images, min_conf)
        features = adapter.compute_head_inputs(self.network, images)
        branch, levels = next(iter(adapter.get_head_branches(self.head).values())), []
        for maps, stride, box_tower, class_tower in zip(features, self.level_strides, *branch, strict=True):
            scores = class_tower(maps).float().sigmoid_().permute(0, 2, 3, 1)
            mask = scores.amax(3) > min_conf
            sides, centres = run_tower_at_cells(box_tower, maps, mask), cell_centres(maps, 1)
            boxes = scores.new_zeros(*mask.shape, 4)
            boxes[mask] = stride * decode_boxes(sides.T[None], centres[mask.flatten(1).nonzero()[:, 1]])[0].T
            levels.append(torch.cat([boxes, scores], 3).flatten(1, 2))
        return torch.cat(levels, 1).mT

    def maps(self, outputs: Outputs) -> Maps:
        """Return the two finest feature maps, and the class probabilities and side distances of every level."""
        # Always the one-to-many branch: the other reads detached features, and cannot train the backbone.
        features = self._get_features(outputs)
        sides, logits, _, strides = self._get_branch_outputs(outputs, "many")

        def split_by_level(flat: Tensor) -> list[Tensor]:
            chunks = flat.split([feature.shape[2] * feature.shape[3] for feature in features], 2)
            return [chunk.unflatten(2, feature.shape[2:]) for chunk, feature in zip(chunks, features, strict=True)]

        return Maps(
            features[:2], split_by_level(logits.float().sigmoid()), split_by_level(decode_dfl(sides) * strides.T)
        )

    def save(self, path: Path, imgsz: int) -> None:
        """Write a checkpoint that Ultralytics also opens without this package."""
        network = deepcopy(self.network).to("cpu", memory_format=torch.contiguous_format).eval().requires_grad_(False)
        convert_to_stored_eps(network)
        network.names, network.nc, network.task = dict(enumerate(self.names)), len(self.names), "detect"
        checkpoint = {
            "model": network,
            "epoch": -1,
            "train_args": {"task": "detect", "imgsz": imgsz},
            "version": version("ultralytics"),
            "thresholds": self.thresholds,
            "thresholds_origin": self.thresholds_origin,
            "yolonsa_format": FORMAT,
            "intensity_ranges": self.intensity_ranges,
            "tile": self.tile,
            "source_tile": self.source_tile,
        }
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.serialization.save(checkpoint, file)

    def _get_features(self, outputs: Outputs) -> list[Tensor]:
        return [outputs.tensors[f"features{level}"] for level in range(len(self.level_strides))]

    def _get_branch_outputs(self, outputs: Outputs, name: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the sides and logits of branch `name`, the (N, 2) cell centres and the (N, 1) strides."""
        centres, strides = create_anchor_points(self._get_features(outputs), self.level_strides)
        return outputs.tensors[f"{name}_sides"], outputs.tensors[f"{name}_logits"], centres, strides


def initialise_dfl_bias(head: Any) -> None:
    """Set the output bias of each box tower of `head` to `create_dfl_bias`, unless it regresses directly."""
    if (bin_count := adapter.get_bin_count(head)) > 1:
        for branch in adapter.get_head_branches(head).values():
            for tower in branch.box_towers:
                tower[-1].bias.data[:] = create_dfl_bias(bin_count)
