"""Evaluation of a head's tower at selected cells. Few cells of an image score enough for their box to be used."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear, max_pool2d, pad

from yolonsa.detectors.ultralytics_adapter import split_conv_block

MAX_SPARSE_FRACTION = 0.25  # of the cells. Above it, gathering patches costs more than it saves


def run_tower_at_cells(tower: Any, features: Tensor, mask: Tensor) -> Tensor:
    """Return the rows of `tower(features)` that `mask` selects.

    Args:
        tower: An eval-mode `Sequential` of convolution blocks that keep the map's size.
        features: (B, C, h, w).
        mask: (B, h, w) cells to evaluate.

    Returns:
        (K, output channels) values of the K selected cells, in row-major order.
    """
    blocks = [split_conv_block(layer) for layer in tower]
    masks = [mask]  # of the cells that each block must output
    for conv, _ in blocks[:0:-1]:
        masks.insert(0, max_pool2d(masks[0].float(), conv.kernel_size, 1, conv.padding) > 0)
    maps = features.permute(0, 2, 3, 1)
    if masks[0].float().mean() > MAX_SPARSE_FRACTION or any(conv.groups > 1 for conv, _ in blocks):
        return tower(features).permute(0, 2, 3, 1)[mask]
    for (conv, activate), block_mask in zip(blocks, masks, strict=True):
        size, radius = conv.kernel_size[0], conv.padding[0]
        windows = pad(maps, (0, 0, *[radius] * 4)).unfold(1, size, 1).unfold(2, size, 1).movedim(3, -1)
        patches = windows[block_mask.nonzero(as_tuple=True)].flatten(1)
        values = linear(patches, conv.weight.movedim(1, -1).flatten(1), conv.bias)
        values = activate(values[..., None, None]).flatten(1)
        if conv is not blocks[-1][0]:
            maps = values.new_zeros(*mask.shape, values.shape[1])
            maps[block_mask] = values
    return values
