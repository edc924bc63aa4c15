from dataclasses import replace

import pytest
from torchvision.models import vgg

from yolonsa.detectors import zoo
from yolonsa.detectors.architectures import deformable_detr, faster_rcnn, fcos, yolov4


def divide_channels(taps):
    return {layer: channels // 4 for layer, channels in taps.items()}


@pytest.fixture(scope="module")
def reduced_architectures():
    """Narrower networks of the same structure, under the same names."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("faster-rcnn-vgg16", "faster-rcnn-r50-fpn"):
            config = faster_rcnn.CONFIGS[name]
            reduced_config = replace(
                config,
                pyramid_channels=config.pyramid_channels and 32,
                hidden_size=64,
                roi_size=3,
                test_proposal_count=32,
                train_proposal_count=64,
                roi_sample_count=32,
            )
            patch.setitem(faster_rcnn.CONFIGS, name, reduced_config)
        patch.setitem(vgg.cfgs, "D", [width if width == "M" else width // 4 for width in vgg.cfgs["D"]])
        config = faster_rcnn.CONFIGS["faster-rcnn-vgg16"]
        patch.setitem(faster_rcnn.CONFIGS, "faster-rcnn-vgg16", replace(config, taps=divide_channels(config.taps)))
        repository, taps = fcos.BACKBONES["fcos-vgg16"]
        patch.setitem(fcos.BACKBONES, "fcos-vgg16", (repository, divide_channels(taps)))
        patch.setattr(fcos, "CHANNELS", 64)
        patch.setattr(yolov4, "WIDTH", 4)
        transformer = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 30}
        patch.setattr(deformable_detr, "TRANSFORMER", deformable_detr.TRANSFORMER | transformer)
        yield


@pytest.fixture(scope="module", params=["yolo11n.yaml", "yolo-mnv3s", *zoo.NAMES])
def model(request):
    return request.param
