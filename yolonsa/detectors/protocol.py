"""The detector protocol: the only interface that the trainer, the losses and the scorer use.

Shapes: B images of H x W pixels, maps of h x w cells and C channels, N candidates, P regions, and M padded boxes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from torch import Tensor, nn

from yolonsa.boxes import Boxes

Part = Literal["backbone", "neck", "head"]
PROPOSALS_PER_OBJECT = 2


@dataclass(frozen=True)
class Outputs:
    """The result of one forward pass. Slicing it selects images.

    Attributes:
        tensors: Detector-specific tensors, each with B as its first dimension.
        size: H and W.
    """

    tensors: dict[str, Tensor]
    size: tuple[int, int]

    def __getitem__(self, images: slice) -> Self:
        return type(self)({name: tensor[images] for name, tensor in self.tensors.items()}, self.size)


@dataclass(frozen=True)
class Maps:
    """The inputs of NSA's pixel-level terms. Every tensor is (B, C, h, w) and spans the whole image.

    Attributes:
        features: Internal feature maps, finest first.
        scores: Probability maps: class, objectness or centreness.
        extents: Distances in pixels from each cell centre to the sides of its predicted box.
    """

    features: list[Tensor]
    scores: list[Tensor] = field(default_factory=list)
    extents: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Instances:
    """The inputs of NSA's instance-level terms. Every tensor is (B, P, C), with one row per region.

    Attributes:
        features: The region features.
        predictions: Scale-invariant predictions, such as class probabilities and relative box offsets.
    """

    features: Tensor
    predictions: list[Tensor]


class Detector(nn.Module, ABC):
    """Base class of every detector.

    Train mode switches only normalisation and dropout. No return type depends on it.

    Args:
        names: The class names, in index order.

    Attributes:
        intensity_ranges: The scale of the 16-bit images that it was trained on, which `save` stores.
        thresholds: The suggested `conf` by class name, which `save` stores. Empty if there were no val labels.
        thresholds_origin: The images and the model on which `thresholds` were selected.
        tile: The side in pixels of the tiles of the large photos that it was trained on, or None. `save` stores it.
        source_tile: The same for the source's images.
        stride: H and W must be multiples of this.
        lr0: The default AdamW learning rate of the architecture.
        untrained_neck: Whether the neck is randomly initialised, in which case `optimizer=auto` selects Muon.
        replayable: Whether `forward` launches the same kernels for any pixel values, as CUDA graph capture requires.
        learns_soft_labels: Whether `losses` weights its targets by their scores.
        least_pseudo_conf: Lower bound of the adaptive threshold for this detector's pseudo-labels.
        consistency_gain: Scales NSA's terms to the magnitude of this detector's loss.
        object_count: The objects in a crowded image of the training data. A detector with a fixed number of proposals
            or queries provides `PROPOSALS_PER_OBJECT` times as many, if that is more.
    """

    stride = 32
    lr0 = 2e-3
    untrained_neck = False
    replayable = False
    learns_soft_labels = False
    least_pseudo_conf = 0.0
    consistency_gain = 1.0
    object_count = 0
    tile: int | None = None
    source_tile: int | None = None

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names
        self.intensity_ranges: dict[str, list[float]] = {}
        self.thresholds: dict[str, float] = {}
        self.thresholds_origin = ""

    @abstractmethod
    def parts(self) -> dict[Part, list[nn.Module]]:
        """List the modules that `freeze` and per-part learning rates refer to.

        Returns:
            The modules of `backbone`, `neck` and `head`. Every parameter and buffer belongs to exactly one part.
        """

    @abstractmethod
    def forward(self, images: Tensor) -> Outputs:
        """Run the network.

        Args:
            images: (B, 3, H, W) RGB in [0, 1]. H and W are multiples of `stride`.

        Returns:
            The tensors that the other methods decode.
        """

    @abstractmethod
    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Compute the supervised detection loss.

        Args:
            outputs: The result of `forward`.
            targets: (B, M) padded boxes in pixels. An ignored region must not be trained as background. Nor should a
                class be where it is not annotated: see `geometry.mask_unannotated_classes`.

        Returns:
            Weighted scalar terms by name, averaged over the batch. Their sum is the loss.
        """

    @abstractmethod
    def candidates(self, outputs: Outputs) -> Tensor:
        """Decode the predictions, before non-maximum suppression.

        Args:
            outputs: The result of `forward`.

        Returns:
            (B, 4 + classes, N): centre x, centre y, width and height in pixels, then the class probabilities.
        """

    @abstractmethod
    def maps(self, outputs: Outputs) -> Maps:
        """Extract the maps that NSA compares at pixel level.

        Args:
            outputs: The result of `forward`.

        Returns:
            (B, C, h, w) maps that are differentiable with respect to the backbone.
        """

    @abstractmethod
    def save(self, path: Path, imgsz: int) -> None:
        """Write a weights file that `load_detector` opens without executing code from it.

        Args:
            path: The destination, written atomically.
            imgsz: The training image size, which is stored in the file.
        """

    def predict_candidates(self, images: Tensor, min_conf: float) -> Tensor:
        """Return the `candidates` of `images` in eval mode. Those that score at most `min_conf` may have any box."""
        return self.candidates(self(images))

    def proposals(self, outputs: Outputs) -> Tensor | None:
        """Select the regions that NSA compares at instance level.

        Args:
            outputs: The result of `forward`.

        Returns:
            (B, P, 4) corners in pixels, without gradient. None for a detector with no instance level.
        """
        return None

    def instances(self, outputs: Outputs, regions: Tensor) -> Instances:
        """Run the head on given regions. Required only if `proposals` returns a tensor.

        Args:
            outputs: The result of `forward`.
            regions: (B, P, 4) corners in pixels. They may be empty or lie outside the image.

        Returns:
            (B, P, C) features and predictions, in the order of `regions`.
        """
        raise NotImplementedError

    def list_layers(self) -> list[nn.Module]:
        """Return the numbered layers that `freeze=N` counts, if the architecture has such a numbering."""
        return []

    def list_class_layers(self) -> list[nn.Module]:
        """Return the layers that output class scores, whose learning rate `class_lr` multiplies."""
        return []

    def set_progress(self, fraction: float) -> None:
        """Receive the completed `fraction` of the stage, from 0 to 1, before each step, for a scheduled loss.

        With `step_graph=True` it is a scalar tensor.
        """
