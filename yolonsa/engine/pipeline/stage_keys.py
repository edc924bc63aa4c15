"""The hash under which a stage is stored. Resuming a run and sharing a stage within a sweep both look it up."""

import json
from hashlib import sha256

from yolonsa.engine.pipeline.run_context import TILING_FINGERPRINT, RunInputs
from yolonsa.engine.pipeline.stages import STAGE_KINDS
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION

KEY_LENGTH = 16


def compute_stage_keys(inputs: RunInputs) -> list[str]:
    """Return a key for each stage of a run. Equal keys imply equal results, and equal earlier stages.

    A key covers `ALGORITHM_VERSION`, the initial weights, the previous key, and the data, length and settings that the
    stage uses. Settings at their defaults are omitted, so adding a setting changes no existing key.
    """
    config, fingerprints = inputs.config, inputs.compute_fingerprints()
    digest = sha256()
    for tensor in inputs.initial_model.state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    run_settings = config.model_dump(include={"imgsz", "seed", "amp", "metric"})
    if TILING_FINGERPRINT in fingerprints:
        run_settings["tile"] = fingerprints[TILING_FINGERPRINT]
    val_fingerprints = [fingerprints["source val"], fingerprints["target val"]]
    digest.update(json.dumps([ALGORITHM_VERSION, run_settings, inputs.initial_model.names, val_fingerprints]).encode())
    total_share, keys = sum(stage.share for stage in inputs.stages), []
    for stage in inputs.stages:
        kind = STAGE_KINDS[stage.trains]
        hours = config.time * stage.share / total_share if config.time and not stage.steps else None
        epochs = None if stage.steps or (hours and kind.fills_budget) else stage.epochs
        reads_target = stage.augments_with_target or inputs.composites_renders(stage)
        streams = [*stage.streams, *(("labelled", "unlabelled") if reads_target else ())]
        settings = stage.dump_changed_values(kind.select_used_keys(stage))
        stream_fingerprints = [fingerprints.get(stream) for stream in streams]
        digest.update(json.dumps([settings, stage.steps, epochs, hours, stream_fingerprints]).encode())
        keys.append(digest.hexdigest()[:KEY_LENGTH])
    return keys
