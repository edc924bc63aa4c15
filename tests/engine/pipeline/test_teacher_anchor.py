"""Self-training with an injected drift that leaves the number of detections unchanged."""

import pytest
import torch
import yaml

import yolonsa
from yolonsa.engine.training.trainer import StageTrainer

STAGE = {"name": "adapt", "streams": {"source": 1, "unlabelled": 1}, "steps": 16, "lr0": 1e-5, "ema": 0, "batch": 2}


def shrink_boxes(head):
    for tower in head.cv2:
        tower[-1].bias.data -= 1.5 * torch.arange(16).repeat(4)


def swap_classes(head):
    for tower in head.cv3:
        for parameter in tower[-1].parameters():
            parameter.data.copy_(parameter.data.flip(0))


@pytest.mark.usefixtures("stub_report")
@pytest.mark.parametrize(
    ("drift", "keys", "expected_steps", "message"),
    [
        (shrink_boxes, {"streams": {"unlabelled": 1}}, 12, "times their initial size"),
        (swap_classes, {}, 12, "AP50 on source images fell"),
        (swap_classes, {"steps": 7}, 7, "AP50 on source images fell"),
        (swap_classes, {"anchored": False}, 16, None),
        (lambda _: None, {}, 16, None),
    ],
)
def test_drift_restores_the_last_good_teacher(
    block_dataset, block_weights, tmp_path, monkeypatch, drift, keys, expected_steps, message
):
    def train_and_drift(trainer, batch, train_step=StageTrainer.train_step):
        if trainer.step == 5 and trainer.callbacks:
            drift(trainer.model.head)
        train_step(trainer, batch)

    monkeypatch.setattr(StageTrainer, "train_step", train_and_drift)
    (tmp_path / "scheme.yaml").write_text(yaml.safe_dump({"stages": [STAGE | {"freeze_bn": True} | keys]}))
    run_keys = {"data": block_dataset / "data.yaml", "model": block_weights, "scheme": tmp_path / "scheme.yaml"}
    result = yolonsa.train(**run_keys, shots=0, amp=False, device="cpu", project=tmp_path)
    assert result.stages[-1].steps == expected_steps
    assert [message in note for note in result.notes if "drifted" in note] == [True] * bool(message)
    assert (result.stages[-1].target.ap50 > 70) == keys.get("anchored", True)
