"""`compare` and `sweep`: plan the trials, train those that are not finished, and rank the results."""

import hashlib
import logging
import re
import traceback
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from yolonsa.config import TrainConfig
from yolonsa.engine.acceleration.devices import parse_gpu_indices, select_device
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.run_directory import DirectoryKind, find_resume_directory, lock_directory
from yolonsa.engine.train import preview_run, train
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION
from yolonsa.engine.training.unused_keys import report_unused_keys
from yolonsa.errors import YolonsaError
from yolonsa.escaping import escape_unprintable, format_command
from yolonsa.experiments.sweep.grid import SweepDefinition, Trial, assign_controls, compute_config_identity
from yolonsa.experiments.sweep.keys import SweepConfig, split_sweep_keys
from yolonsa.experiments.sweep.local_cluster import run_trials_locally
from yolonsa.experiments.sweep.ranking import RankingEntry, TrialResult, rank_settings
from yolonsa.experiments.sweep.ray_cluster import run_trials_on_ray, validate_ray_address
from yolonsa.experiments.sweep.report import REPORT_FILES, log_ranking, write_sweep_report
from yolonsa.experiments.sweep.resources import Job, TrialFunction, validate_cluster_device
from yolonsa.experiments.sweep.stored_runs import (
    archive_files,
    is_run_finished,
    load_outdated_manifests,
    match_finished_runs,
)
from yolonsa.files import create_unique_directory, find_config_file, write_text
from yolonsa.integrations.loggers import open_event_emitter, select_logger_classes
from yolonsa.interrupts import handle_interrupts
from yolonsa.reporting.page import Table, format_percent
from yolonsa.reporting.progress import format_duration
from yolonsa.terminal import suppress_output

logger = logging.getLogger(__name__)

DEFINITION_FILE = "sweep.yaml"


@dataclass(frozen=True)
class SweepResult:
    """The result of a sweep.

    Attributes:
        folder: The sweep directory.
        ranking: One entry per setting, best first.
        outcomes: The result of every trial.
    """

    folder: Path
    ranking: list[RankingEntry]
    outcomes: list[TrialResult]


@dataclass(frozen=True)
class TrialPlan:
    """A trial, the cache key of each of its stages, and a key that covers its configuration, data and algorithm."""

    trial: Trial
    stage_keys: list[str]
    key: str
    unused_keys: dict[str, str]

    @property
    def title(self) -> str:
        """The setting's label and the seed."""
        return escape_unprintable(f"{self.trial.label} seed={self.trial.config.seed}")

    def find_run_directory(self, sweep_directory: Path) -> Path:
        """Return the run directory, matched by `key` only: the label changes if a resumed sweep varies another key."""
        prefix = re.sub(r"[^\w=+]+", "_", self.title, flags=re.ASCII).strip("_")[-80:].replace("=", "-")
        runs_directory = sweep_directory / "runs"
        return next(runs_directory.glob(f"*-{self.key}"), runs_directory / f"{prefix}-{self.key}")


@handle_interrupts()
def run_sweep(keys: dict[str, Any], verb: str) -> SweepResult:
    """Start or resume a sweep, and write its reports.

    Args:
        keys: Keys of `SweepConfig`, and training keys with one value or a list of values.
        verb: "compare" or "sweep"; the default directory name and the command in messages.

    Returns:
        The ranking and the result of every trial. All trials were trained by one algorithm version.

    Raises:
        YolonsaError: A key or the data is invalid, or a trial failed. Reports are written before a failure is raised.
    """
    config, training_keys = split_sweep_keys(keys)
    kind = DirectoryKind("sweep", verb, DEFINITION_FILE, "report.html")
    resume_directory = (
        find_resume_directory(kind, config.resume, config.project, config.name) if config.resume else None
    )
    definition = _load_definition(config, training_keys, resume_directory)
    trials = definition.list_trials()
    controls = assign_controls(trials, definition.control)
    _validate_resources(config.cluster, trials)
    plans = [_plan_trial(trial, str(resume_directory or config.project)) for trial in trials]
    if not resume_directory:
        report_unused_keys(_find_keys_unused_by_all(plans))

    project_directory = Path(config.project).expanduser()
    sweep_directory = (resume_directory or create_unique_directory(project_directory, config.name or verb)).resolve()
    with lock_directory(sweep_directory, kind):
        run_directories = [plan.find_run_directory(sweep_directory) for plan in plans]
        pending = {path: plan for path, plan in zip(run_directories, plans, strict=True) if not is_run_finished(path)}
        stored_directories = _resolve_algorithm_change(sweep_directory, trials, verb) if pending else None
        errors: dict[Path, str] = {}
        if not stored_directories:
            definition.save(sweep_directory / DEFINITION_FILE)
            _log_plan(plans, list(pending.values()), sweep_directory)
            errors = _train_pending(pending, sweep_directory, config)
        results = [
            TrialResult(trial, path, None if path in errors else TrainResult.load(path), errors.get(path))
            for trial, path in zip(trials, stored_directories or run_directories, strict=True)
        ]
        ranking = rank_settings(results, controls)
        report_path = sweep_directory / "report.html"
        if not (stored_directories and report_path.exists()):
            write_sweep_report(sweep_directory, results, ranking)
    log_ranking(results, ranking)
    logger.info("%s: %s", "Stored report" if stored_directories else "Report", report_path)
    if errors:
        raise YolonsaError(
            f"{len(errors)} of {len(plans)} trials failed, the first with: {next(iter(errors.values()))} "
            f"To retry them: {format_command(verb, resume=sweep_directory)}"
        )
    return SweepResult(sweep_directory, ranking, results)


def train_trial(config: TrainConfig, run_directory: Path, stage_cache_directory: Path) -> str | None:
    """Train or resume one trial without console output. Return its error message, or None if it succeeded."""
    if not stage_cache_directory.with_name(DEFINITION_FILE).exists():
        return (
            f"A node cannot access {stage_cache_directory.parent}. "
            "Set project= to storage that every node mounts at the same path."
        )
    traceback_path = run_directory.with_name(f"{run_directory.name}.error.txt")
    try:
        with suppress_output(), open_event_emitter(config) as emit_event:
            train(config, run_directory, stage_cache_directory, emit_event=emit_event)
    except Exception as error:
        write_text(traceback_path, traceback.format_exc())
        return str(error) if isinstance(error, YolonsaError) else f"{error!r}. See {traceback_path}."
    traceback_path.unlink(missing_ok=True)
    return None


def _load_definition(
    config: SweepConfig, training_keys: dict[str, Any], resume_directory: Path | None
) -> SweepDefinition:
    stored = SweepDefinition.load(resume_directory / DEFINITION_FILE) if resume_directory else SweepDefinition([{}])
    base = SweepDefinition.load(find_config_file("sweep", config.cfg)) if config.cfg else stored
    definition = base.apply_overrides(training_keys, config.control)
    if resume_directory:
        identities = {compute_config_identity(trial.config) for trial in definition.list_trials()}
        if not all(compute_config_identity(trial.config) in identities for trial in stored.list_trials()):
            raise YolonsaError(
                f"These keys exclude trials of the sweep in {resume_directory}, and resuming may only add trials. "
                "Select another sweep with resume=DIRECTORY, or omit resume= to start a new one."
            )
    return definition


def _validate_resources(cluster: str | None, trials: list[Trial]) -> None:
    for device in {trial.config.device for trial in trials}:
        if cluster and device:
            validate_cluster_device(device)
        if cluster == "local":
            parse_gpu_indices(device)
        elif not cluster:
            select_device(device)
    if cluster and cluster != "local":
        validate_ray_address(cluster)


def _plan_trial(trial: Trial, project: str) -> TrialPlan:
    select_logger_classes(trial.config.model_dump())  # raises if an extra is missing
    stage_keys, unused_keys = preview_run(trial.config.model_copy(update={"project": project}))
    digest = hashlib.sha256(repr((compute_config_identity(trial.config), stage_keys)).encode())
    return TrialPlan(trial, stage_keys, digest.hexdigest()[:12], unused_keys)


def _find_keys_unused_by_all(plans: list[TrialPlan]) -> dict[str, str]:
    """Return the messages of the keys that affect no trial. A key may be meant for some of the schemes only."""
    used_keys = set()
    for plan in plans:
        config = plan.trial.config
        stage_keys = {f"{stage}.{key}" for stage, keys in config.stages.items() for key in keys}
        used_keys |= (config.model_fields_set | stage_keys) - plan.unused_keys.keys()
    return {key: text for plan in plans for key, text in plan.unused_keys.items() if text and key not in used_keys}


def _resolve_algorithm_change(sweep_directory: Path, trials: list[Trial], verb: str) -> list[Path] | None:
    """Handle runs that another algorithm version trained, which are never ranked with this version's.

    Returns:
        The run directory of each trial if that version finished them all. Otherwise None: the trials are to be
        trained by this version, and that version's reports have been archived.
    """
    manifests = load_outdated_manifests(sweep_directory / "runs")
    if not manifests:
        return None
    version = max(manifest.algorithm_version for manifest in manifests.values())
    manifests = {path: manifest for path, manifest in manifests.items() if manifest.algorithm_version == version}
    notice = f"This sweep was trained by algorithm version {version}; the installed version is {ALGORITHM_VERSION}."
    if run_directories := match_finished_runs(trials, manifests):
        command = format_command(verb, cfg=sweep_directory / DEFINITION_FILE)
        logger.warning("%s These are its stored results. To train it again in a new directory: %s", notice, command)
        return run_directories
    archive_files([sweep_directory / name for name in (*REPORT_FILES, DEFINITION_FILE)], version)
    logger.warning(
        "%s Trials of different versions are not ranked together, so the installed version trains every trial. "
        "The %d earlier runs stay in runs/, and their reports are kept as *.algorithm-%d.*.",
        notice,
        len(manifests),
        version,
    )
    return None


def _log_plan(plans: list[TrialPlan], pending: list[TrialPlan], sweep_directory: Path) -> None:
    seeds_by_label: dict[str, list[str]] = {}
    for plan in plans:
        seeds_by_label.setdefault(plan.trial.label, []).append(str(plan.trial.config.seed))
    pending_counts = Counter(plan.trial.label for plan in pending)
    rows = [[label, ", ".join(seeds), str(pending_counts[label])] for label, seeds in seeds_by_label.items()]
    stage_keys = [key for plan in plans for key in plan.stage_keys]
    logger.info("Plan for %s", sweep_directory)
    Table(["setting", "seeds", "to train"], rows, text_columns=(0, 1)).log()
    logger.info(
        "Trials: %d, of which %d to train. Stages: %d, of which %d are distinct and each trained once.",
        len(plans),
        len(pending),
        len(stage_keys),
        len(set(stage_keys)),
    )


def _train_pending(pending: dict[Path, TrialPlan], sweep_directory: Path, config: SweepConfig) -> dict[Path, str]:
    """Train the trials in `pending`, and return the error message of each failed one by run directory."""
    run_trial = partial(train_trial, stage_cache_directory=sweep_directory / "stages")
    jobs = [(pending[path].trial.config, path) for path in _interleave_by_first_stage(pending)]
    errors = {}
    with closing(_run_jobs(run_trial, jobs, config)) as completions:
        for completed_count, (run_directory, error) in enumerate(completions, 1):
            if error:
                errors[run_directory] = escape_unprintable(error)
                status = f"failed: {errors[run_directory]}"
            else:
                status = _format_trial_status(TrainResult.load(run_directory))
            logger.info("[%d/%d] %s: %s", completed_count, len(jobs), pending[run_directory].title, status)
    return errors


def _run_jobs(run_trial: TrialFunction, jobs: list[Job], config: SweepConfig) -> Generator[tuple[Path, str | None]]:
    if not (config.cluster and jobs):
        return ((run_directory, run_trial(trial_config, run_directory)) for trial_config, run_directory in jobs)
    if config.cluster == "local":
        return run_trials_locally(run_trial, jobs, config.parallel)
    return run_trials_on_ray(run_trial, jobs, config.cluster, config.parallel)


def _format_trial_status(result: TrainResult) -> str:
    score = result.stages[-1].target
    ap50 = format_percent(score.ap50 if score else None)
    return f"target AP50 {ap50}{' (drawn data)' if result.drawn else ''}, {format_duration(result.seconds)}"


def _interleave_by_first_stage(plans: dict[Path, TrialPlan]) -> list[Path]:
    """Order the run directories so that concurrent trials do not block on the same first stage."""
    stage_counts: Counter[str] = Counter()
    occurrence_indices = {}
    for run_directory, plan in plans.items():
        occurrence_indices[run_directory] = stage_counts[plan.stage_keys[0]]
        stage_counts[plan.stage_keys[0]] += 1
    return sorted(plans, key=occurrence_indices.__getitem__)
