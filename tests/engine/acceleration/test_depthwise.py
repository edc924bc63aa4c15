from copy import deepcopy

import pytest
import torch
from torch import nn

from yolonsa.engine.acceleration.depthwise import FastDepthwise, enable_fast_depthwise


def build_layer_pair(size, stride):
    torch.manual_seed(0)
    reference = nn.Conv2d(6, 6, size, stride, size // 2, groups=6, bias=False)
    fast = deepcopy(reference)
    fast.__class__ = FastDepthwise
    return reference, fast


def run_forward_backward(layer, images, half=False):
    images = images.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        output = layer(images)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype))
    return output.detach(), images.grad, layer.weight.grad


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [3, 5, 7])
def test_output_and_gradients_match_conv2d(size, stride):
    for shape in [(12, 16), (13, 11), (8, 9), (2, 3), (1, 2), (1, 1)]:
        for layout in (torch.contiguous_format, torch.channels_last):
            reference, fast = (layer.to(memory_format=layout) for layer in build_layer_pair(size, stride))
            images = torch.randn(2, 6, *shape).contiguous(memory_format=layout)
            torch.testing.assert_close(
                run_forward_backward(fast, images), run_forward_backward(reference, images), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize(("size", "stride"), [(3, 2), (5, 1), (5, 2), (7, 2)])
def test_bfloat16_results_are_close_to_float32(size, stride):
    reference, fast = (layer.to(memory_format=torch.channels_last) for layer in build_layer_pair(size, stride))
    images = torch.randn(2, 6, 13, 16).contiguous(memory_format=torch.channels_last)
    actual = run_forward_backward(fast, images, half=True)
    assert [part.dtype for part in actual] == [torch.bfloat16, torch.float32, torch.float32]
    for part, expected in zip(actual, run_forward_backward(reference, images), strict=True):
        assert (part - expected).norm() < 0.02 * expected.norm()


def test_frozen_filter_propagates_input_gradient():
    reference, fast = (layer.requires_grad_(False) for layer in build_layer_pair(5, 2))
    images = torch.randn(2, 6, 9, 8)
    torch.testing.assert_close(run_forward_backward(fast, images), run_forward_backward(reference, images))


@pytest.mark.parametrize(
    ("overrides", "is_replaced"),
    [
        ({}, True),
        ({"kernel_size": 3, "padding": 1, "stride": 2}, True),
        ({"kernel_size": 3, "padding": 1}, False),
        ({"kernel_size": 4}, False),
        ({"kernel_size": (5, 3)}, False),
        ({"bias": True}, False),
        ({"groups": 2}, False),
        ({"out_channels": 8}, False),
        ({"dilation": 2}, False),
        ({"padding": 0}, False),
        ({"padding_mode": "reflect"}, False),
        ({"stride": (1, 2)}, False),
    ],
)
def test_only_supported_layers_are_replaced(overrides, is_replaced):
    default_arguments = {
        "in_channels": 4,
        "out_channels": 4,
        "kernel_size": 5,
        "padding": 2,
        "groups": 4,
        "bias": False,
    }
    model = nn.Sequential(nn.Conv2d(**default_arguments | overrides))
    enable_fast_depthwise(model)
    assert isinstance(model[0], FastDepthwise) == is_replaced


def test_filter_wider_than_input_matches_conv2d():
    reference, _ = build_layer_pair(9, 1)
    fast, images = deepcopy(reference), torch.randn(2, 6, 1, 2)
    enable_fast_depthwise(fast)
    torch.testing.assert_close(run_forward_backward(fast, images), run_forward_backward(reference, images))
