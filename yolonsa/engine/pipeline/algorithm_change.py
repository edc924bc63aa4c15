"""Resuming a run that another version of the training algorithm started."""

import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from yolonsa.engine.pipeline.manifest import Manifest
from yolonsa.engine.pipeline.run_context import RunContext
from yolonsa.engine.pipeline.stage_keys import KEY_LENGTH
from yolonsa.engine.pipeline.stages import create_stage_kind
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION, StageDirectory


def migrate_run(manifest: Manifest, context: RunContext, run_directory: Path, stage_root: Path) -> Manifest:
    """Decide which stored stages the current algorithm continues from. The caller holds the run's lock.

    Finished stages are reused if the rebuilt model can load all of them; otherwise every stage trains again. An
    interrupted stage restarts, so no stage is trained by two versions. Files that are not reused are first copied to
    `algorithm-N` in `run_directory`.

    Args:
        manifest: The stored manifest, whose `algorithm_version` is not `ALGORITHM_VERSION`.
        context: The resumed run.
        run_directory: The run's output directory.
        stage_root: The directory that holds a subdirectory for each stage key.

    Returns:
        The manifest to save: the same plan, a new key for each stage still to train, and a note on what was done.
    """
    stages = context.inputs.stages
    directories = [StageDirectory(stage_root / key) for key in manifest.stage_keys]
    finished_count = next(
        (index for index, directory in enumerate(directories) if not directory.read_json("finished")), len(stages)
    )
    is_compatible = all(
        create_stage_kind(stage, context).is_output_compatible(
            directory.load_state("result") or {}, run_directory / "weights" / f"{stage.name}.pt"
        )
        for stage, directory in zip(stages[:finished_count], directories, strict=False)
    )
    reused_count = finished_count if is_compatible else 0

    archive_directory = run_directory / f"algorithm-{manifest.algorithm_version}"
    unused_paths = [directory.path for directory in directories[reused_count:] if any(directory.path.glob("*.pt"))]
    if not is_compatible:
        unused_paths += run_directory.glob("weights")
    for path in unused_paths:
        shutil.copytree(path, archive_directory / path.name, dirs_exist_ok=True)

    names = [stage.name for stage in stages]
    note = f"This run started under algorithm version {manifest.algorithm_version}, and resumed under version "
    note += f"{ALGORITHM_VERSION}."
    if not is_compatible:
        note += " Its stored state does not fit the rebuilt model, so it trains again from the first stage."
    if reused_count:
        note += f" Stages from the earlier algorithm: {', '.join(names[:reused_count])}."
    if reused_count < len(stages):
        note += f" Stages trained from their first step by the current algorithm: {', '.join(names[reused_count:])}."
    if unused_paths:
        note += f" The stored files that were not reused are in {archive_directory}."

    # Deriving each key from `reused_count` separates these stages from those of any run with another history.
    new_keys = [
        sha256(f"{key} {reused_count} {ALGORITHM_VERSION}".encode()).hexdigest()[:KEY_LENGTH]
        for key in manifest.stage_keys[reused_count:]
    ]
    return replace(
        manifest,
        stage_keys=[*manifest.stage_keys[:reused_count], *new_keys],
        algorithm_version=ALGORITHM_VERSION,
        notes=(*manifest.notes, note),
    )
