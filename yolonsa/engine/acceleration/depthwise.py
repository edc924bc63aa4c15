"""A fast backward pass for depthwise convolutions on a CPU.

oneDNN has no fast kernel for the weight gradient of a filter wider than 3, nor for the bfloat16 input gradient of a
strided one. These take over half of a MobileNet's step, so both are computed with other, fast kernels.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.nn.grad import conv2d_weight


class _DepthwiseFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, stride: int) -> Tensor:
        context.save_for_backward(images, weight)
        context.stride = stride
        return conv2d(images, weight, None, stride, weight.shape[3] // 2, 1, len(weight))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        images, weight = context.saved_tensors
        stride, channels, padding = context.stride, len(weight), weight.shape[3] // 2
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        input_gradient = weight_gradient = None
        if context.needs_input_grad[0] and gradient.dtype == torch.float32:
            arguments = (None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], channels, [True, False, False])
            input_gradient = torch.ops.aten.convolution_backward(gradient, images, weight, *arguments)[0]
        elif context.needs_input_grad[0]:
            dilated_gradient = gradient
            if stride > 1:
                dilated_gradient = torch.zeros_like(images)
                dilated_gradient[:, :, ::stride, ::stride] = gradient
            input_gradient = conv2d(dilated_gradient, weight.flip(2, 3), None, 1, padding, 1, channels)
        if context.needs_input_grad[1] and padding == 1:
            weight_gradient = conv2d_weight(images, weight.shape, gradient, stride, 1, groups=channels)
        elif context.needs_input_grad[1]:
            weight_gradient = torch.empty_like(weight)
            block_offsets = sorted({*range(0, 2 * padding - 1, 3), 2 * padding - 2})
            for row in block_offsets:
                for column in block_offsets:
                    # Each 3 x 3 block of the filter is a separate filter applied to the shifted input.
                    top, left = padding - row, padding - column
                    shifted = pad(images, (left, 2 - left, top, 2 - top))
                    weight_gradient[:, :, row : row + 3, column : column + 3] = conv2d_weight(
                        shifted, (channels, 1, 3, 3), gradient, stride, groups=channels
                    )
        return input_gradient, weight_gradient, None


class FastDepthwise(nn.Conv2d):
    """A depthwise `Conv2d` with the same parameters and results, and a faster backward pass on a CPU."""

    def forward(self, images: Tensor) -> Tensor:
        """Convolve `images` (N, C, H, W) to (N, C, ceil(H / stride), ceil(W / stride))."""
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else images.dtype
        return _DepthwiseFunction.apply(images.to(dtype), self.weight.to(dtype), self.stride[0])


def enable_fast_depthwise(model: nn.Module) -> None:
    """Change the class of the supported layers of `model` to `FastDepthwise`, in place. Do not pickle the result."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d and layer.groups == layer.in_channels == layer.out_channels and layer.bias is None:
            size, stride = layer.kernel_size[0], layer.stride[0]
            shape = (layer.kernel_size, layer.padding, layer.stride, layer.dilation, layer.padding_mode)
            is_same_padded = shape == ((size, size), (size // 2, size // 2), (stride, stride), (1, 1), "zeros")
            if is_same_padded and size % 2 and 3 <= size <= 7 and (size > 3 or stride > 1):
                layer.__class__ = FastDepthwise
