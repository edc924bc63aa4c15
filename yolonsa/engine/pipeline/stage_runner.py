"""Training of each stage at most once, and copying of its outputs to the run directory."""

import shutil
import time
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from yolonsa.datasets.io.damage import collect_damaged_images
from yolonsa.engine.pipeline.events import StageEndEvent, StageEvent
from yolonsa.engine.pipeline.results import START_STAGE_NAME, StageResult
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stages import create_stage_kind
from yolonsa.engine.pipeline.stages.protocol import PipelineState, StageKind
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.files import write_atomically, write_text
from yolonsa.schemes import Stage


def create_stage_event(stage: Stage, context: RunContext) -> StageEvent:
    """Describe a planned stage to callbacks: its name, and its length in steps and in epochs."""
    return StageEvent(stage.name, stage.steps or 1, create_stage_kind(stage, context).count_epochs())


class StageRunner:
    """Runs the stages of one run, in order. Every process calls its methods.

    Attributes:
        state: The detector and labels after the latest stage.
        results: The result of each stage so far.
        rows: The rows of results.csv so far.
        notes: The notes of the stages so far.
        damaged_images: The error message of each image that a stage skipped, by path.
        seconds_before_resume: The training time that earlier processes spent on this run.
    """

    def __init__(self, context: RunContext, run_directory: Path, emit_event: EventEmitter) -> None:
        self.context, self.run_directory, self.emit_event = context, run_directory, emit_event
        self.state = PipelineState(deepcopy(context.inputs.initial_model))
        self.results: list[StageResult] = []
        self.rows: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.damaged_images: dict[str, str] = {}
        self.seconds_before_resume = 0.0

    def run_start_stage(self) -> None:
        """Score the initial model as a stage of no steps, if a val image has a class that it knows."""
        if result := self.context.distributed.run_and_broadcast(self._score_initial_model):
            self.results.append(result)
            self.emit_event("on_validation_end", result)

    def run_stage(self, stage: Stage, directory: StageDirectory) -> None:
        """Train `stage` unless `directory` holds its output, then load and publish that output."""
        distributed, kind = self.context.distributed, create_stage_kind(stage, self.context)
        read_record = partial(directory.read_json, "finished")
        self.emit_event("on_stage_start", create_stage_event(stage, self.context))
        start_time = time.monotonic()
        with directory.lock() if distributed.is_main_process else nullcontext():
            if not distributed.run_and_broadcast(read_record):
                self._train_stage(kind, directory)
        record: Any = distributed.run_and_broadcast(read_record)
        stored_state: Any = distributed.run_and_broadcast(partial(directory.load_state, "result"))
        kind.apply_output(self.state, stored_state)
        result = replace(StageResult.from_dict(record["result"]), shared=record["run"] != self.run_directory.name)
        self.results.append(result)
        self.rows += record["rows"]
        self.notes += record["notes"]
        self.damaged_images |= record.get("damaged_images", {})
        if not result.shared:
            self.seconds_before_resume += max(0, result.seconds - (time.monotonic() - start_time))
        if distributed.is_main_process:
            self._publish_stage(kind, directory, result)

    def _score_initial_model(self) -> StageResult | None:
        context, baseline, start_time = self.context, self.context.inputs.baseline, time.monotonic()
        if not baseline:
            return None
        source, target = (
            baseline.evaluate(
                context.inputs.splits.val[domain],
                context.config,
                context.device,
                context.inputs.tiling.get_tile(domain),
            )
            for domain in ("source", "target")
        )
        if target:
            target.save(self.run_directory / "evaluations" / f"{START_STAGE_NAME}.npz")
        scores = [evaluation.score if evaluation else None for evaluation in (source, target)]
        return StageResult(START_STAGE_NAME, 0, time.monotonic() - start_time, False, *scores) if any(scores) else None

    def _train_stage(self, kind: StageKind, directory: StageDirectory) -> None:
        with collect_damaged_images() as damaged:
            output = kind.train(self.state, directory, self.emit_event)
        damaged = self.context.distributed.merge_dictionaries(damaged)
        if output:
            directory.save_state("result", output.state)
            record = {
                "result": asdict(output.result),
                "rows": output.rows,
                "notes": output.notes,
                "damaged_images": damaged,
            }
            directory.write_json("finished", {"run": self.run_directory.name} | record)
            directory.delete_checkpoint()

    def _publish_stage(self, kind: StageKind, directory: StageDirectory, result: StageResult) -> None:
        weights_path = self.run_directory / "weights" / f"{result.name}.pt"
        kind.save_weights(self.state, weights_path)
        for path in directory.path.glob("*/[!.]*"):
            with write_atomically(self.run_directory / path.relative_to(directory.path)) as partial_path:
                shutil.copyfile(path, partial_path)
        write_text(self.run_directory / "results.csv", pd.DataFrame(self.rows).to_csv(index=False, float_format="%.5g"))
        if result.source or result.target:
            self.emit_event("on_validation_end", result)
        self.emit_event("on_stage_end", StageEndEvent(result, weights_path if weights_path.exists() else None))
