"""The foundation labeller: a frozen vision transformer, and a small YOLO head that is trained on its features."""

import json
import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from yolonsa.boxes import Boxes
from yolonsa.detectors.hub import fetch_hub_file, format_error, select_tensors
from yolonsa.detectors.protocol import Detector, Maps, Outputs, Part
from yolonsa.detectors.yolo.loss import compute_yolo_loss, create_anchor_points, create_dfl_bias, decode_candidates
from yolonsa.errors import YolonsaError

BIN_COUNT, WIDTH = 16, 96
DOWNLOAD_ADVICE = "Or set foundation= to a local directory with a timm ViT, or use scheme=nsa, which needs none."


class FoundationEncoder(nn.Module):
    """A frozen vision transformer from timm.

    Args:
        name: A hub repository or a local directory, with model.safetensors and config.json.

    Raises:
        YolonsaError: If the files are unavailable, incomplete or not those of a timm vision transformer.
    """

    def __init__(self, name: str) -> None:
        import timm

        super().__init__()
        self.weights_path = fetch_hub_file(name, "model.safetensors", DOWNLOAD_ADVICE)
        try:
            config = json.loads(fetch_hub_file(name, "config.json", DOWNLOAD_ADVICE).read_bytes())
            for statistic in ("mean", "std"):
                self.register_buffer(statistic, torch.tensor(config["pretrained_cfg"][statistic])[:, None, None])
            self.vit = timm.create_model(
                config["architecture"],
                pretrained=True,
                pretrained_cfg_overlay={"file": str(self.weights_path)},
                num_classes=0,
                dynamic_img_size=True,
            )
            self.patch_size: int = self.vit.patch_embed.patch_size[0]
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError, SafetensorError) as error:
            raise YolonsaError(
                f"foundation={name} is not a vision transformer in timm's format ({format_error(error):.300})."
            ) from error
        # timm ignores missing tensors whenever it discards a classifier.
        select_tensors(load_file(self.weights_path), self.vit.state_dict(), name)
        self.channels: int = self.vit.embed_dim
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, channels, H / patch_size, W / patch_size) features of (B, 3, H, W) RGB `images` in [0, 1]."""
        normalised = (images - self.get_buffer("mean")) / self.get_buffer("std")
        normalised = normalised.to(next(self.parameters()).dtype)
        return self.vit.forward_intermediates(normalised, indices=1, norm=True, intermediates_only=True)[0]


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.SiLU(),
    )


class LabellerHead(Detector):
    """A YOLO head on encoder features, which predicts at strides of 0.5, 1 and 2 patches.

    Args:
        names: The class names.
        channels: Channels of the encoder's features.
        patch_size: Stride of the encoder's features, in pixels.
    """

    replayable = True
    lr0 = 3e-3

    def __init__(self, names: list[str], channels: int, patch_size: int) -> None:
        super().__init__(names)
        self.patch_size, self.level_strides = patch_size, [patch_size / 2, float(patch_size), 2.0 * patch_size]
        self.stem = nn.Sequential(
            nn.Dropout2d(0.2), _build_conv_block(channels, WIDTH, 1), _build_conv_block(WIDTH, WIDTH)
        )
        self.branches = nn.ModuleList(
            [
                nn.Sequential(
                    _build_conv_block(WIDTH, 2 * WIDTH, 1),
                    nn.PixelShuffle(2),
                    _build_conv_block(WIDTH // 2, WIDTH // 2),
                ),
                _build_conv_block(WIDTH, WIDTH),
                nn.Sequential(_build_conv_block(WIDTH, WIDTH, stride=2), _build_conv_block(WIDTH, WIDTH)),
            ]
        )
        self.outputs = nn.ModuleList(
            nn.Conv2d(width, 4 * BIN_COUNT + len(names), 1) for width in (WIDTH // 2, WIDTH, WIDTH)
        )
        for output in self.outputs:
            bias = output.get_parameter("bias").data
            bias[: 4 * BIN_COUNT], bias[4 * BIN_COUNT :] = create_dfl_bias(BIN_COUNT), math.log(0.002 / len(names))

    def parts(self) -> dict[Part, list[nn.Module]]:
        """Return the stem and the branches as the neck, and the output convolutions as the head."""
        return {"backbone": [], "neck": [self.stem, self.branches], "head": [self.outputs]}

    def forward(self, images: Tensor) -> Outputs:
        """Return one (B, 4 * bins + classes, h, w) map per level. `images` is (B, channels, h, w) encoder features."""
        stem = self.stem(images)
        levels = [output(branch(stem)) for branch, output in zip(self.branches, self.outputs, strict=True)]
        size = (images.shape[2] * self.patch_size, images.shape[3] * self.patch_size)
        return Outputs({str(level): maps for level, maps in enumerate(levels)}, size)

    def losses(self, outputs: Outputs, targets: Boxes) -> dict[str, Tensor]:
        """Return the terms `box`, `class` and `sides` of `compute_yolo_loss`."""
        return compute_yolo_loss(*self._flatten_outputs(outputs), self.level_strides, outputs.size, targets)

    def candidates(self, outputs: Outputs) -> Tensor:
        """Return (B, 4 + classes, N) candidates, one per cell, in image pixels."""
        return decode_candidates(*self._flatten_outputs(outputs))

    def maps(self, outputs: Outputs) -> Maps:
        """Raise `NotImplementedError`: a labeller is not trained with NSA's terms."""
        raise NotImplementedError("LabellerHead does not support NSA's consistency terms.")

    def save(self, path: Path, imgsz: int) -> None:
        """Raise `NotImplementedError`: a run stores a labeller's labels, not its weights."""
        raise NotImplementedError("LabellerHead has no weights file format.")

    def _flatten_outputs(self, outputs: Outputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the sides, logits, cell centres and strides that `compute_yolo_loss` takes."""
        levels = list(outputs.tensors.values())
        sides, logits = torch.cat([maps.flatten(2) for maps in levels], 2).tensor_split([4 * BIN_COUNT], 1)
        return sides, logits, *create_anchor_points(levels, self.level_strides)
