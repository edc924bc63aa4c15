"""Runs of a sweep that another algorithm version trained. They are identified by manifest, not by key."""

from pathlib import Path
from typing import Any

from yolonsa.config import TrainConfig
from yolonsa.engine.pipeline.manifest import RESUME_MUTABLE_KEYS, Manifest
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION
from yolonsa.experiments.sweep.grid import Trial
from yolonsa.files import write_atomically
from yolonsa.schemes import load_scheme


def is_run_finished(run_directory: Path) -> bool:
    """Return whether `run_directory` contains report.html, which a run writes last."""
    return (run_directory / "report.html").exists()


def load_outdated_manifests(runs_directory: Path) -> dict[Path, Manifest]:
    """Return, by run directory, the manifests in `runs_directory` whose version is not `ALGORITHM_VERSION`."""
    manifests = {path: Manifest.load(path, TrainConfig()) for path in sorted(runs_directory.glob("*/"))}
    return {
        path: manifest
        for path, manifest in manifests.items()
        if manifest and manifest.algorithm_version != ALGORITHM_VERSION
    }


def match_finished_runs(trials: list[Trial], manifests: dict[Path, Manifest]) -> list[Path] | None:
    """Find a finished run with the same configuration and data for every trial.

    Args:
        trials: The trials of the sweep.
        manifests: The candidate runs, all of one algorithm version, by run directory.

    Returns:
        The run directory of each trial, or None if any trial has no match.
    """
    candidates: dict[str, list[Path]] = {}
    for path in filter(is_run_finished, manifests):
        candidates.setdefault(_serialise_config(manifests[path].config), []).append(path)
    run_directories = []
    for trial in trials:
        inputs = RunInputs.load(trial.config, load_scheme(trial.config))
        matches = [
            path
            for path in candidates.get(_serialise_config(inputs.config), [])
            if _has_same_data(manifests[path], path, inputs) and _has_same_stages(manifests[path], inputs)
        ]
        if not matches:
            return None
        run_directories.append(matches[0])
    return run_directories


def archive_files(paths: list[Path], algorithm_version: int) -> None:
    """Copy each existing file to STEM.algorithm-N.SUFFIX, unless the copy of the last path shows this was done."""
    copies = {path: path.with_suffix(f".algorithm-{algorithm_version}{path.suffix}") for path in paths}
    if copies[paths[-1]].exists():
        return
    for path in filter(Path.exists, paths):
        with write_atomically(copies[path]) as partial_path:
            path.copy(partial_path)


def _serialise_config(config: TrainConfig) -> str:
    """Serialise all values, since a manifest stores some defaults as explicit values."""
    return config.model_dump_json(exclude=RESUME_MUTABLE_KEYS)


def _has_same_data(manifest: Manifest, run_directory: Path, inputs: RunInputs) -> bool:
    if not manifest.has_legacy_fingerprints:
        return manifest.fingerprints == inputs.compute_fingerprints()
    if manifest.fingerprints == inputs.compute_fingerprints(legacy=True):
        return True
    # Release 0.3.0 may have selected other images from the same data.
    legacy_inputs = RunInputs.load(inputs.config, inputs.scheme, legacy_directory=run_directory)
    return manifest.fingerprints == legacy_inputs.compute_fingerprints(legacy=True)


def _has_same_stages(manifest: Manifest, inputs: RunInputs) -> bool:
    """Return False if the user's scheme file has been edited. Built-in schemes belong to the algorithm version."""
    if not Path(inputs.config.scheme).is_file():
        return True
    stored: list[dict[str, Any]] = [stage.model_dump() for stage in manifest.scheme.stages]
    derived_keys = {"bound_keys", "sgd_loss"}  # the current algorithm adds them to the file's keys
    expected = [
        stage.model_dump(exclude=derived_keys, exclude_unset=True, exclude_none=True) for stage in inputs.stages
    ]
    return len(stored) == len(expected) and all(
        values == values | overrides for values, overrides in zip(stored, expected, strict=True)
    )
