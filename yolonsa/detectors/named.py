"""Detectors that are stored as plain data: an architecture name, class names and tensors."""

from abc import abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn

from yolonsa.class_names import match_names
from yolonsa.detectors.protocol import Detector
from yolonsa.files import write_atomically

FORMAT = 1


class NamedDetector(Detector):
    """A detector that `zoo` can rebuild from the name of its architecture.

    Args:
        architecture: Its key in `zoo.NAMES`.
        names: The class names.
        pretrained: Whether the subclass loads pretrained backbone weights.
    """

    def __init__(self, architecture: str, names: list[str], pretrained: bool) -> None:
        super().__init__(names)
        self.architecture = architecture

    @abstractmethod
    def class_rows(self) -> dict[nn.Module, Tensor]:
        """List the layers whose output size depends on the class count.

        Returns:
            For each such layer, the (classes, K) indices of the output rows that belong to each class.
        """

    def list_class_layers(self) -> list[nn.Module]:
        """Return the layers whose size depends on the classes."""
        return list(self.class_rows())

    def save(self, path: Path, imgsz: int) -> None:
        """Atomically write the architecture name, class names, `imgsz`, `object_count` and state dict to `path`."""
        state = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        header = {"format": FORMAT, "architecture": self.architecture, "names": list(self.names), "imgsz": imgsz}
        header |= {"object_count": self.object_count, "tile": self.tile, "source_tile": self.source_tile}
        header |= {"thresholds": self.thresholds, "thresholds_origin": self.thresholds_origin}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save({**header, "intensity_ranges": self.intensity_ranges, "state": state}, file)

    def transfer_weights_from(self, source: NamedDetector) -> None:
        """Copy the weights of `source`, matching the class rows by name.

        Args:
            source: A detector of the same architecture. The rows of classes that it lacks keep their current values.
        """
        matches = match_names(self.names, source.names)
        layer_names = {layer: name for name, layer in self.named_modules()}
        state = source.state_dict()
        for (layer, rows), source_rows in zip(self.class_rows().items(), source.class_rows().values(), strict=True):
            for name, tensor in layer.state_dict(prefix=f"{layer_names[layer]}.").items():
                source_tensor = state[name]
                tensor[_mask_other_rows(rows, len(tensor))] = source_tensor[
                    _mask_other_rows(source_rows, len(source_tensor))
                ]
                tensor[rows[list(matches)]] = source_tensor[source_rows[list(matches.values())]]
                state[name] = tensor
        self.load_state_dict(state)
        self.object_count = source.object_count


def _mask_other_rows(rows: Tensor, row_count: int) -> Tensor:
    """Return a (row_count,) mask of the indices that are not in `rows`."""
    return ~torch.isin(torch.arange(row_count), rows.flatten())
