"""Batched colour and texture augmentations. Views are in random order, so a slice is a random subset."""

import math

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from yolonsa.constants import PAD_VALUE


def _sample_jitter(count: int, amount: float, reference: Tensor) -> Tensor:
    """Return (count, 1, 1) uniform samples in [-amount, amount], with the dtype and device of `reference`."""
    return reference.new_empty(count, 1, 1).uniform_(-amount, amount)


def apply_colour_jitter(
    views: Tensor, hue: float, saturation: float, brightness: float, contrast: float = 0.0, keep_hue: bool = False
) -> Tensor:
    """Apply one random colour matrix to each view.

    Args:
        views: (N, 3, H, W) values from `Warp.warp_images`, where 0 is the padding colour.
        hue: Maximum hue rotation, in turns.
        saturation: Maximum relative change of saturation.
        brightness: Maximum relative change of brightness.
        contrast: Maximum relative change of contrast.
        keep_hue: Whether colours outside [0, 1] keep their hue. Clamping each channel turns bright orange to yellow.

    Returns:
        (N, 3, H, W) channels-last images in [0, 1].
    """
    count, identity = len(views), torch.eye(3, device=views.device)
    gray_projection = torch.full_like(identity, 1 / 3)
    hue_rotation = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)  # 90 degrees about the gray axis
    angle = _sample_jitter(count, 2 * math.pi * hue, views)
    chroma = (1 + _sample_jitter(count, saturation, views)) * (
        angle.cos() * (identity - gray_projection) + angle.sin() * hue_rotation
    )
    gain = 1 + _sample_jitter(count, brightness, views)
    matrix = gain * (1 + _sample_jitter(count, contrast, views)) * (gray_projection + chroma)
    pixels = torch.baddbmm(gain * PAD_VALUE / 255, views.flatten(2).mT, matrix)
    if keep_hue:
        high, low = pixels.amax(2, keepdim=True).clamp_(min=1e-6), pixels.amin(2, keepdim=True).clamp_(max=0)
        pixels.sub_(low).mul_(high.clamp(max=1) / (high - low))
    return pixels.clamp_(0, 1).unflatten(1, views.shape[2:]).permute(0, 3, 1, 2)


def apply_texture_jitter(images: Tensor, strength: float, keep_colours: bool = False) -> Tensor:
    """Blur or sharpen half of the images, and apply gamma, noise, posterisation and solarisation to subsets.

    Args:
        images: (N, 3, H, W) in [0, 1], modified in place.
        strength: From 0 to 1.
        keep_colours: Whether to omit gamma, posterisation and solarisation, which change the colour of an area.

    Returns:
        `images`, clamped to [0, 1].
    """
    filtered = images[: (len(images) + 1) // 2]
    blurred = conv2d(filtered, filtered.new_full((3, 1, 3, 3), 1 / 9), padding=1, groups=3)
    filtered.lerp_(blurred, _sample_jitter(len(filtered), strength, images)[..., None]).clamp_(0, 1)

    gamma, noisy, posterised = images[::3], images[1::4], images[2::8]
    if not keep_colours:
        gamma.add_(1e-3).log_().mul_(_sample_jitter(len(gamma), 0.5 * strength, images).exp()[..., None]).exp_()
    noisy.addcmul_(torch.rand_like(images[:1]) - 0.5, _sample_jitter(len(noisy), 0.2 * strength, images)[..., None])
    if keep_colours:
        return images.clamp_(0, 1)
    levels = 2 ** (8 - 5 * strength * torch.rand_like(posterised[:, :1, :1, :1]))
    posterised.mul_(levels).round_().div_(levels)
    solarised = images[7::16]
    solarised.copy_(solarised.where(solarised <= 1 - 0.3 * strength, 1 - solarised))
    return images.clamp_(0, 1)
