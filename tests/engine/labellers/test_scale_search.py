"""The search for labelling scales, on a model whose confidence peaks at one scale."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from yolonsa.datasets.records import Record
from yolonsa.engine.labellers.scale_search import select_label_scales
from yolonsa.schemes import Stage


def select_scales(best_scale, peak_score=0.8, imgsz=384, **keys):
    def predict_records(records, scale):
        score = peak_score / (1 + math.log(scale / best_scale) ** 2)
        false_scores = [0.1 * peak_score] * round(10 * scale**2)
        return [replace(record, scores=np.float32([score, *false_scores])) for record in records]

    stage = Stage(name="stage", streams={"source": 1}, steps=1, **keys)
    model = SimpleNamespace(predict_records=predict_records, imgsz=imgsz)
    return select_label_scales(model, [Record.create_unlabelled("a")], stage)


@pytest.mark.parametrize("best_scale", [1 / 3, 0.5, 1.2, 2, 3])
def test_scales_enclose_the_most_confident_one(best_scale):
    smaller, larger = select_scales(best_scale)
    assert smaller < best_scale < larger == pytest.approx(1.5 * smaller)


def test_search_is_limited():
    assert select_scales(8) == (2.25, 3.375)
    assert select_scales(8, imgsz=640) == (1.5, 2.25)
    assert select_scales(3, peak_score=0) == (1, 1.5)
    assert select_scales(3, scale=0.2, bound_keys=["scale"]) == (1, 1.2)
