"""ImageNet backbones and a feature pyramid from torchvision, with timm's pretrained weights."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.ops import FeaturePyramidNetwork

from yolonsa.detectors.hub import IMAGENET_MEAN, IMAGENET_STD, load_timm_backbone

MOBILENET = "timm/mobilenetv3_small_100.lamb_in1k"
RESNET50 = "timm/resnet50.tv_in1k"
VGG16 = "timm/vgg16.tv_in1k"


def _build_vgg16() -> nn.Sequential:
    layers = models.vgg.make_layers(models.vgg.cfgs["D"])
    for layer in layers:
        # VGG has no normalisation layers, so activations vanish with the default initialisation.
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return layers


LAYERS: dict[str, Callable[[], nn.Sequential]] = {
    # timm's weights were trained with BatchNorm's default eps, which is not torchvision's choice for this network.
    MOBILENET: lambda: models.mobilenet_v3_small(norm_layer=nn.BatchNorm2d).features,
    RESNET50: lambda: nn.Sequential(*models.resnet50(zero_init_residual=True).children()),
    VGG16: _build_vgg16,
}


class Backbone(nn.Module):
    """An ImageNet backbone, truncated after the last layer in `taps`.

    Args:
        repository: A key of `LAYERS`, which is also the hub name of the weights.
        taps: Maps the index of each layer whose output is returned to its channel count.
        pretrained: Whether to load the ImageNet weights.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, repository: str, taps: dict[int, int], pretrained: bool) -> None:
        super().__init__()
        self.taps = taps
        self.layers = nn.Sequential(*list(LAYERS[repository]())[: max(taps) + 1])
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)
        if pretrained:
            load_timm_backbone(self.layers, repository)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return one (B, C, h, w) map per tap, finest first, for (B, 3, H, W) RGB `images` in [0, 1]."""
        x, maps = (images - self.mean).div_(self.std), []
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in self.taps:
                maps.append(x)
        return maps


class Pyramid(FeaturePyramidNetwork):
    """torchvision's feature pyramid, with lists in place of dictionaries."""

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """Return the (B, out_channels, h, w) pyramid levels for the backbone's `maps`, finest first."""
        return list(super().forward({str(level): x for level, x in enumerate(maps)}).values())
