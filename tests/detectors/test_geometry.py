import torch

from yolonsa.detectors.geometry import average_by_objectness


def test_average_by_objectness_selects_the_confident_anchor():
    rows = torch.tensor([[[1.0, 2], [900, 900], [900, 900], [3, 4]]])
    actual = average_by_objectness(rows, torch.tensor([[9.0, -9, -9, 9]]), 2)
    torch.testing.assert_close(actual, torch.tensor([[[1.0, 2], [3, 4]]]), atol=1e-3, rtol=0)
