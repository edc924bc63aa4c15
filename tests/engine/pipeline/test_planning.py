"""Division of `time=` among stages, with fixed costs for each step and for the labeller."""

import time
from contextlib import closing

import pytest
import torch

from yolonsa import YolonsaError
from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.labellers.ensemble import EnsembleLabeller
from yolonsa.engine.labellers.foundation import FoundationLabeller
from yolonsa.engine.pipeline import planning
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.pipeline.stages import detector
from yolonsa.engine.pipeline.stages.protocol import StageCost
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.schemes import ClassAssignment, load_scheme

SCHEME = """
defaults: {epochs: 1}
stages:
  - {name: first, streams: {source: 1}, share: 1}
  - {name: labeller, trains: labeller, streams: {source: 1, unlabelled: 1}, share: 5}
  - {name: second, streams: {unlabelled: 1}, labels: labeller, share: 1}
  - {name: third, streams: {unlabelled: 1}, labels: labeller, share: 3}
"""


@pytest.fixture
def plan_steps(short_run_keys, tiny_vit_directory, tmp_path, monkeypatch):
    """A function that returns the steps of each detector stage, for a budget of 1,000 seconds at 1 second per step."""
    (tmp_path / "scheme.yaml").write_text(SCHEME)
    monkeypatch.setattr(detector.DetectorStage, "_time_steps", lambda *_: StageCost(1.0, 0.0, 0.0))
    monkeypatch.setattr(planning, "estimate_evidence_seconds", lambda *_: 3.0)

    def compute_steps(labelling_seconds, fixed_count=0, **overrides):
        monkeypatch.setattr(FoundationLabeller, "plan_stage", lambda labeller, *_: (labeller.stage, labelling_seconds))
        hours = (1000 + 3) / planning.BUDGET_FRACTION / 3600
        keys = {
            "scheme": tmp_path / "scheme.yaml",
            "foundation": tiny_vit_directory,
            "shots": 0,
            "steps": None,
            "time": hours,
        }
        config = parse_train_config(short_run_keys | keys | overrides)
        with closing(ImageCache(0)) as cache:
            context = RunContext(
                RunInputs.load(config, load_scheme(config)), torch.device("cpu"), DistributedContext(), cache
            )
            fixed_stages = {
                stage.name: stage.model_copy(update={"steps": 100}) for stage in context.inputs.stages[:fixed_count]
            }
            plans = planning.plan_stages(context, time.monotonic(), fixed_stages)
        return [plan.stage.steps for plan in plans if not plan.stage.produces_labels]

    return compute_steps


@pytest.mark.parametrize(("labelling_seconds", "steps"), [(500, [100, 100, 300]), (100, [100, 200, 600])])
@pytest.mark.parametrize("fixed_count", [0, 2], ids=["no shared stages", "labeller shared with an earlier trial"])
def test_later_stages_get_unused_labeller_time(plan_steps, labelling_seconds, steps, fixed_count):
    assert plan_steps(labelling_seconds, fixed_count) == pytest.approx(steps, abs=2)


def test_detector_that_labels_gets_the_unused_labeller_time_first(plan_steps, monkeypatch):
    values = {"assignments": [ClassAssignment(labellers={"detector": ""})]}
    monkeypatch.setattr(EnsembleLabeller, "plan_stage", lambda self, *_: (self.stage.model_copy(update=values), 100))
    assert plan_steps(None) == pytest.approx([500, 100, 300], abs=6)


def test_step_is_timed_with_placeholder_boxes_on_unlabelled_images(
    short_run_keys, tiny_vit_directory, tmp_path, monkeypatch
):
    timed_records = []

    def record_unlabelled_stream(trainer, _):
        timed_records.extend(trainer.loader.streams.get("unlabelled", []))
        return 1.0

    monkeypatch.setattr(detector, "measure_step_seconds", record_unlabelled_stream)
    (tmp_path / "scheme.yaml").write_text(SCHEME)
    config = parse_train_config(
        short_run_keys | {"scheme": tmp_path / "scheme.yaml", "foundation": tiny_vit_directory, "shots": 0, "steps": 20}
    )
    with closing(ImageCache(0)) as cache:
        context = RunContext(
            RunInputs.load(config, load_scheme(config)), torch.device("cpu"), DistributedContext(), cache
        )
        planning.plan_stages(context, time.monotonic(), {})
    unlabelled = context.inputs.splits.streams["unlabelled"]
    assert {record.image for record in timed_records} == {record.image for record in unlabelled}
    assert all(len(record.classes) for record in timed_records) and not any(
        len(record.classes) for record in unlabelled
    )


def test_labeller_with_explicit_steps_counts_against_budget(plan_steps):
    stages = {"labeller": {"steps": 10}}
    assert plan_steps(400, stages=stages) == pytest.approx([200, 100, 300], abs=2)
    with pytest.raises(YolonsaError, match="spent by the end of stage 'labeller'"):
        plan_steps(900, stages=stages)
