"""`source_zoom=auto` and `crop=auto` on records with known object sizes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from yolonsa.datasets.records import Record
from yolonsa.engine.pipeline.stages.view_scale import select_view_scale
from yolonsa.schemes import Stage


@pytest.fixture
def select_scale(block_dataset):
    image = str(block_dataset / "renders/train/images/2.png")  # square

    def create_records(size):
        return [Record(image, np.float32([[0, 0, size / 640, size / 640]]), np.zeros(1, np.int16))] * 6

    def select(target_size, stream="unlabelled", hours=1, **keys):
        streams = {"source": create_records(60), "labelled": create_records(target_size)}
        streams["unlabelled"] = [Record.create_unlabelled(image)] * 6
        pseudo_labelled = [replace(record, scores=np.float32([0.8])) for record in create_records(target_size)]
        pseudo_labelled += [replace(record, scores=np.float32([0.1])) for record in 2 * create_records(600)]
        model = SimpleNamespace(stride=32, names=["car"])
        context = SimpleNamespace(
            inputs=SimpleNamespace(initial_model=model, splits=SimpleNamespace(streams=streams)),
            config=SimpleNamespace(imgsz=640, time=hours),
            device=torch.device("cpu"),
        )
        keys = {"crop": "auto", "source_zoom": "auto"} | keys
        stage = Stage(name="stage", streams={"source": 1, stream: 1}, steps=1, **keys)
        stage = select_view_scale(stage, context, pseudo_labelled)
        return stage.source_zoom, stage.crop

    return select


@pytest.mark.parametrize("stream", ["labelled", "unlabelled"])
@pytest.mark.parametrize(
    ("target_size", "expected"), [(60, (1, 0.33)), (80, (1, 0.44)), (120, (2, 0.66)), (300, (3, 1)), (30, (0.5, 0.25))]
)
def test_zoom_and_crop_follow_the_confident_target_objects(select_scale, stream, target_size, expected):
    assert select_scale(target_size, stream) == expected


def test_bound_scale_disables_the_zoom_and_no_time_budget_the_crop(select_scale):
    assert select_scale(120, bound_keys=["scale"]) == (1, 0.66)
    assert select_scale(120, hours=None) == (2, 1)
    assert select_scale(120, crop=0.4, source_zoom=1.2) == (1.2, 0.4)
