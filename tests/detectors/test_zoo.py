import sys

import pytest
import torch

from yolonsa.detectors import zoo
from yolonsa.errors import YolonsaError


@pytest.fixture
def checkpoint(tmp_path):
    zoo.build_model("Faster-RCNN-MobileNet", ["car", "bus"], False).save(tmp_path / "best.pt", 96)
    return torch.load(tmp_path / "best.pt", weights_only=True)


def test_restore_transfers_the_background_row_and_matching_classes(checkpoint):
    stored = checkpoint["state"]["classifier.weight"]
    transferred = zoo.restore_model(checkpoint, ["tram", "van", "car"]).classifier.weight
    assert torch.equal(transferred[[0, 3]], stored[[0, 1]])
    assert not torch.equal(transferred[2], stored[2])
    assert torch.equal(zoo.restore_model(checkpoint, ["tram"]).classifier.weight[0], stored[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "format 2"), ({"state": {}}, "do not match"), ({"architecture": "fcos-vgg"}, "fcos-vgg16")],
)
def test_restore_error_names_the_cause(checkpoint, change, message):
    with pytest.raises(YolonsaError, match=message):
        zoo.restore_model(checkpoint | change)


def test_detr_without_transformers_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(YolonsaError, match=r"yolonsa\[detr\]"):
        zoo.build_model("deformable-detr-r50", ["car"], False)
