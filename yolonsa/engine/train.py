"""The `train` verb: from a configuration to a finished run directory, new or resumed."""

import json
import logging
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from yolonsa.config import TrainConfig
from yolonsa.datasets.io.damage import collect_damaged_images, format_damage_notes
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.acceleration.allocator import retain_freed_memory
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.pipeline.algorithm_change import migrate_run
from yolonsa.engine.pipeline.events import RunEvent
from yolonsa.engine.pipeline.evidence.label_free import add_label_free_evidence
from yolonsa.engine.pipeline.evidence.labelled import add_labelled_evidence
from yolonsa.engine.pipeline.manifest import Manifest, StageSeconds
from yolonsa.engine.pipeline.planning import plan_shared_stages
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.run_context import TILING_FINGERPRINT, RunContext, RunInputs
from yolonsa.engine.pipeline.run_directory import RUN_DIRECTORY_KIND, find_resume_directory, lock_directory
from yolonsa.engine.pipeline.stage_keys import compute_stage_keys
from yolonsa.engine.pipeline.stage_runner import StageRunner, create_stage_event
from yolonsa.engine.pipeline.stages import validate_stages
from yolonsa.engine.pipeline.stages.protocol import StagePlan
from yolonsa.engine.pipeline.summary import log_plan, log_result
from yolonsa.engine.pipeline.time_budget import TimeBudget
from yolonsa.engine.training.distributed import init_distributed, is_distributed_launch, launch_workers
from yolonsa.engine.training.events import EventEmitter, ignore_event
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION, StageDirectory
from yolonsa.engine.training.trainer import can_capture_graphs
from yolonsa.engine.training.unused_keys import report_unused_keys
from yolonsa.errors import YolonsaError
from yolonsa.files import check_output_outside_dataset, create_unique_directory
from yolonsa.interrupts import handle_interrupts
from yolonsa.reporting.run_page import write_run_page
from yolonsa.schemes import load_scheme
from yolonsa.terminal import suppress_output

logger = logging.getLogger(__name__)


def preview_run(config: TrainConfig) -> tuple[list[str], dict[str, str]]:
    """Validate a configuration and its data without training. Return each stage's key, and the unused keys."""
    inputs = RunInputs.load(config, load_scheme(config))
    validate_stages(inputs.stages, device_count=1)
    check_output_outside_dataset(Path(config.project), inputs.list_images())
    return compute_stage_keys(inputs), inputs.find_unused_keys()


@handle_interrupts()
@retain_freed_memory()
def train(
    config: TrainConfig,
    run_directory: Path | None = None,
    stage_cache_directory: Path | None = None,
    start_time: float | None = None,
    emit_event: EventEmitter = ignore_event,
) -> TrainResult:
    """Start or resume a run, or return its result if it is already finished.

    Args:
        config: The keys of the run. A resumed run uses its stored keys, which these must not contradict.
        run_directory: The output directory. By default it follows from `resume`, `project` and `name`.
        stage_cache_directory: Where stages are stored. Runs with the same one train equal stages once.
        start_time: The `time.monotonic()` from which `time=` counts. By default, now.
        emit_event: Receives the run's events, in the main process.

    Returns:
        The contents of the run's metrics.json.
    """
    start_time = start_time or time.monotonic()
    with init_distributed(config.device) as distributed, ExitStack() as stack:
        if not distributed.is_main_process:
            stack.enter_context(suppress_output())
            emit_event = ignore_event
        run_directory, manifest, result = distributed.run_and_broadcast(
            partial(_load_existing_run, run_directory, config)
        )
        if result:
            logger.info("%s is already finished.", run_directory)
            return result
        config = manifest.config if manifest else config
        device = select_device(config.device)
        inputs = _load_inputs(config, manifest, run_directory)
        project_directory = Path(config.project).expanduser().resolve()
        stage_cache_directory = stage_cache_directory and stage_cache_directory.resolve()
        check_output_outside_dataset(run_directory or project_directory, inputs.list_images())
        device_count = distributed.world_size if is_distributed_launch() else len((config.device or "").split(","))
        validate_stages(inputs.stages, device_count)

        if not manifest and not stage_cache_directory:  # a sweep checks the keys of all its trials together
            report_unused_keys(inputs.find_unused_keys())

        create_directory = partial(create_unique_directory, project_directory, config.name or "train")
        if device_count > distributed.world_size:
            run_directory = run_directory or create_directory()
            request = {
                "keys": config.dump_explicit_values(),
                "run_directory": run_directory,
                "stage_cache_directory": stage_cache_directory,
                "start_time": start_time,
                "log_level": logger.getEffectiveLevel(),
            }
            launch_workers(device_count, json.dumps(request, default=str), emit_event)
            return TrainResult.load(run_directory)

        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        damaged_images = stack.enter_context(collect_damaged_images())
        context = RunContext(inputs, device, distributed, stack.enter_context(closing(ImageCache(config.cache_gb))))
        if config.step_graph and not can_capture_graphs(inputs.initial_model, context.trainer_options):
            raise YolonsaError("step_graph=True needs one CUDA GPU, an Ultralytics YOLO and compile=False.")
        if manifest:
            fingerprints = inputs.compute_fingerprints(manifest.has_legacy_fingerprints)
            distributed.run_and_broadcast(partial(manifest.verify_fingerprints, fingerprints))
            plans = [StagePlan(stage, None) for stage in inputs.stages]
        else:
            manifest, plans = _plan_run(context, stage_cache_directory, start_time)
        run_directory = run_directory or distributed.run_and_broadcast(create_directory)
        stage_root = stage_cache_directory or run_directory / "resume"
        log_plan(context, plans)
        if distributed.is_main_process:
            stack.enter_context(lock_directory(run_directory, RUN_DIRECTORY_KIND))
        manifest = distributed.run_and_broadcast(partial(_prepare_run, manifest, context, run_directory, stage_root))

        stages = [plan.stage for plan in plans]
        stage_events = tuple(create_stage_event(stage, context) for stage in stages)
        names = tuple(inputs.initial_model.names)
        emit_event("on_run_start", RunEvent(run_directory, inputs.config.model_dump(), names, stage_events))
        runner = StageRunner(context, run_directory, emit_event)
        if manifest.stage_seconds:
            runner.state.callbacks = [budget := TimeBudget(manifest, run_directory, start_time)]
            if distributed.is_main_process:
                stack.callback(budget.save_manifest)
        runner.run_start_stage()
        for stage, key in zip(stages, manifest.stage_keys, strict=True):
            runner.run_stage(stage, StageDirectory(stage_root / key))
        runner.damaged_images |= damaged_images  # from outside the stages
        result = distributed.run_and_broadcast(
            partial(_save_result, runner, manifest, start_time, bool(stage_cache_directory))
        )
    emit_event("on_run_end", result)
    if distributed.is_main_process:
        log_result(result, logged_notes=inputs.splits.notes)
    return result


def _load_existing_run(
    run_directory: Path | None, config: TrainConfig
) -> tuple[Path | None, Manifest | None, TrainResult | None]:
    """Return the absolute run directory, its manifest and its result. Each is None if it does not exist yet."""
    if config.resume and not run_directory:
        has_data = bool(config.data or config.target)
        run_directory = find_resume_directory(RUN_DIRECTORY_KIND, config.resume, config.project, config.name, has_data)
    if not run_directory:
        return None, None, None
    run_directory = run_directory.resolve()
    manifest = Manifest.load(run_directory, config)
    if not (run_directory / "metrics.json").exists():
        return run_directory, manifest, None
    if not (run_directory / "report.html").exists():
        with lock_directory(run_directory, RUN_DIRECTORY_KIND):
            _delete_partial_files(run_directory)
            _finalize_run(run_directory)
    return run_directory, manifest, TrainResult.load(run_directory)


def _load_inputs(config: TrainConfig, manifest: Manifest | None, run_directory: Path | None) -> RunInputs:
    if not manifest:
        return RunInputs.load(config, load_scheme(config))
    working_directory = manifest.working_directory if manifest.working_directory.is_dir() else None
    legacy_directory = run_directory if manifest.has_legacy_fingerprints else None
    config, scheme = manifest.resolve_paths()
    if TILING_FINGERPRINT not in manifest.fingerprints:  # also a run of a release without tile=auto
        config = config.model_copy(update={"tile": False})
    return RunInputs.load(config, scheme, working_directory, legacy_directory)


def _plan_run(
    context: RunContext, stage_cache_directory: Path | None, start_time: float
) -> tuple[Manifest, list[StagePlan]]:
    inputs = context.inputs
    stage_keys = compute_stage_keys(inputs)
    plans = plan_shared_stages(context, start_time, stage_keys, stage_cache_directory)
    scheme = inputs.scheme.model_copy(update={"stages": [plan.stage for plan in plans]})
    manifest = Manifest(inputs.config, scheme, stage_keys, inputs.compute_fingerprints(), Path.cwd())
    if stage_cache_directory or not any(plan.scalable_seconds for plan in plans):  # shared stages keep their steps
        return manifest, plans
    stage_seconds = {plan.stage.name: StageSeconds(plan.scalable_seconds, plan.fixed_seconds) for plan in plans}
    return replace(manifest, stage_seconds=stage_seconds), plans


def _prepare_run(manifest: Manifest, context: RunContext, run_directory: Path, stage_root: Path) -> Manifest:
    """Write the manifest and the image lists to the locked `run_directory`, and return the manifest to follow."""
    _delete_partial_files(run_directory)
    if manifest.algorithm_version != ALGORITHM_VERSION:
        manifest = migrate_run(manifest, context, run_directory, stage_root)
    manifest.save(run_directory)
    context.inputs.untiled_splits.save(run_directory)
    for note in manifest.notes:
        logger.warning(note)
    return manifest


def _save_result(runner: StageRunner, manifest: Manifest, start_time: float, is_trial: bool) -> TrainResult:
    inputs, config = runner.context.inputs, manifest.config
    result = TrainResult(
        folder=runner.run_directory,
        scheme=config.scheme,
        model=config.model,
        names=inputs.initial_model.names,
        drawn=inputs.drawn,
        seconds=0.0,
        notes=[*inputs.splits.notes, *manifest.notes, *runner.notes, *format_damage_notes(runner.damaged_images)],
        stages=runner.results,
    )
    if result.stages[-1].target:
        result = add_labelled_evidence(result, inputs, manifest.scheme.keep_start)
    else:
        result = add_label_free_evidence(result, runner.context, runner.state, writes_sample=not is_trial)
    result = replace(result, seconds=time.monotonic() - start_time + runner.seconds_before_resume)
    detector, imgsz, baseline = runner.state.detector, inputs.config.imgsz, inputs.baseline
    if result.keeps_start and baseline:
        detector = inputs.initial_model
        imgsz = baseline.trained_imgsz if baseline.has_same_classes else imgsz
    # Scores shift between the domains, so thresholds from the source would not hold on the target.
    if score := result.stages[0 if result.keeps_start else -1].target:
        detector.thresholds = score.suggest_thresholds(detector.names)
        detector.thresholds_origin = f"maximum F1 of the weights at imgsz={imgsz} on {score.images:,} target val images"
    detector.save(result.weights, imgsz)
    result.save()
    _finalize_run(runner.run_directory)
    return result


def _delete_partial_files(run_directory: Path) -> None:
    for path in run_directory.rglob(".*.partial"):
        path.unlink()


def _finalize_run(run_directory: Path) -> None:
    shutil.rmtree(run_directory / "resume", ignore_errors=True)
    write_run_page(run_directory)
