"""Rescaling of stages when throughput changes after planning, on a simulated clock."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import yolonsa
from yolonsa.config import TrainConfig
from yolonsa.engine.pipeline import planning, time_budget
from yolonsa.engine.pipeline.manifest import Manifest, StageSeconds
from yolonsa.engine.pipeline.stages.protocol import StagePlan
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.step_schedule import StepSchedule
from yolonsa.engine.training.trainer import StageTrainer
from yolonsa.schemes import Scheme, Stage

PLAN = {"first": 1000, "fixed": 400, "last": 2000}  # steps, at 1 second each
SCORING_SECONDS, BUDGET_SECONDS = 20, 3600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def simulate_run(clock, monkeypatch):
    def simulate(get_slowdown, spent_seconds=0.0):
        stages = [Stage(name=name, streams={"source": 1}, steps=steps) for name, steps in PLAN.items()]
        stage_seconds = {name: StageSeconds(steps, SCORING_SECONDS) for name, steps in PLAN.items()}
        stage_seconds["fixed"] = StageSeconds(0, sum(stage_seconds["fixed"]))
        scheme = Scheme(description="", pretrained=True, stages=stages)
        manifest = Manifest(TrainConfig(time=1), scheme, [], {}, Path(), stage_seconds=stage_seconds)
        budget, step_counts = time_budget.TimeBudget(replace(manifest, spent_seconds=spent_seconds), Path(), 0), []
        for stage in stages:
            trainer = StageTrainer.__new__(StageTrainer)
            trainer.stage, trainer.schedule, trainer.step = stage, StepSchedule(stage.steps, {}), 0
            trainer.options = SimpleNamespace(distributed=DistributedContext())
            while trainer.step < trainer.steps:
                clock.now += get_slowdown(clock.now)
                trainer.step += 1
                if trainer.step % (stage.steps // 40) == 0:
                    budget.on_interval_end(trainer)
            clock.now += SCORING_SECONDS * get_slowdown(clock.now)
            step_counts.append(trainer.step)
        return step_counts

    monkeypatch.setattr(Manifest, "save", lambda *_: None)
    return simulate


@pytest.mark.parametrize("slowdown", [0.5, 1, 2])
@pytest.mark.parametrize("change_fraction", [0, 0.2, 0.5, 0.9])
def test_run_ends_within_three_percent_and_keeps_explicit_steps(simulate_run, clock, slowdown, change_fraction):
    step_counts = simulate_run(lambda now: slowdown if now >= change_fraction * BUDGET_SECONDS else 1)
    assert clock.now == pytest.approx(BUDGET_SECONDS, rel=0.03)
    assert step_counts[1] == PLAN["fixed"]


def test_scalable_stages_keep_their_proportions(simulate_run):
    first, _, last = simulate_run(lambda _: 1.5)
    assert last / first == pytest.approx(2, rel=0.05)


def test_resumed_run_has_only_the_unspent_time(simulate_run, clock):
    simulate_run(lambda _: 1, spent_seconds=1000)
    assert 1000 + clock.now == pytest.approx(BUDGET_SECONDS, rel=0.03)


@pytest.mark.parametrize(("slowdown", "expected"), [(100, [250, 400, 500]), (0.01, [4000, 400, 8000])])
def test_rescaling_is_limited_to_a_factor_of_four(simulate_run, slowdown, expected):
    assert simulate_run(lambda _: slowdown) == expected


def test_schedule_is_continuous_and_ends_at_the_planned_step():
    schedule = StepSchedule(100, {20: 60, 40: 120})
    assert [schedule.locate_step(step) for step in (19, 20, 40, 120)] == [
        (19, 1, 100),
        (20, 2, 60),
        (60, 0.5, 120),
        (100, 0.5, 120),
    ]
    schedule.set_step_count(30, 60)
    assert schedule.changes == {20: 60}


@pytest.mark.usefixtures("stub_report")
def test_resumed_and_rescaled_run_is_reproducible(short_run_keys, tmp_path, monkeypatch, clock, hash_weights):
    def plan_six_steps(context, *_):
        return [StagePlan(stage.model_copy(update={"steps": 6}), 1800, 1800) for stage in context.inputs.stages]

    def train_slowly(trainer, batch, train_step=StageTrainer.train_step):
        if (trainer.stage.name, trainer.step) == ("real", 1) and not interruptions:
            interruptions.append(clock.now)
            raise KeyboardInterrupt
        train_step(trainer, batch)
        clock.now += 500 if trainer.stage.name == "virtual" else 100

    keys, interruptions = short_run_keys | {"project": tmp_path, "time": 1}, []
    del keys["steps"]
    with monkeypatch.context() as patch:
        patch.setattr(planning, "plan_stages", plan_six_steps)
        patch.setattr(StageTrainer, "train_step", train_slowly)
        patch.setattr("yolonsa.engine.train.TimeBudget", lambda *values: time_budget.TimeBudget(*values[:2], clock.now))
        with pytest.raises(KeyboardInterrupt):
            yolonsa.train(**keys)
        resumed = yolonsa.train(resume=tmp_path / "train")
    assert [stage.steps for stage in resumed.stages] == [4, 14]
    assert clock.now == pytest.approx(BUDGET_SECONDS, rel=0.03)
    repeated = yolonsa.train(**keys | {"scheme": resumed.folder / "config.yaml"})
    assert hash_weights(repeated.weights) == hash_weights(resumed.weights)
