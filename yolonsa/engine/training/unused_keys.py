"""Detection of the user's keys that cannot affect any stage that runs."""

import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from yolonsa.config import ConsistencyConfig, FoundationConfig, PseudoLabelConfig, StageConfig, TrainConfig
from yolonsa.config.messages import format_value
from yolonsa.detectors.protocol import Detector
from yolonsa.errors import YolonsaError
from yolonsa.schemes import Stage

logger = logging.getLogger(__name__)

LENGTH_AND_SELECTION_KEYS = {"epochs", "steps", "share", "when", "unless", "assignments", "fine_tuning"}
# They locate or limit the labeller's work, so a script may pass them whatever its data. They give a warning only.
LABELLER_RESOURCE_KEYS = {"foundation", "foundation_views", "foundation_photos", "foundation_gb"}


class Requirement(NamedTuple):
    """What a stage must have for `keys` to affect it. `description` completes "it needs"."""

    keys: Collection[str]
    description: str
    is_met: Callable[[Stage], Any]


def _list_requirements(detector: Detector, pretrained: bool) -> list[Requirement]:
    def has_heavy_view(stage: Stage) -> bool:
        return "heavy" in stage.views and bool(stage.hid or stage.produces_labels)

    def has_mosaic_view(stage: Stage) -> bool:
        return "plain" in stage.views or has_heavy_view(stage) or stage.produces_labels

    has_instance_level = type(detector).proposals is not Detector.proposals
    texture_keys = ["texture_window", "texture_bounds", "texture_weights", "peak_window"]
    rows: list[tuple[Collection[str], str, Callable[[Stage], Any]]] = [
        (FoundationConfig.model_fields, "a labeller stage", lambda stage: stage.produces_labels),
        (ConsistencyConfig.model_fields, "a light view, as in scheme=nsa", lambda stage: "light" in stage.views),
        (
            ["lid_share", "lid_scale", "lid_shift", "lid_colour"],
            "lid or insd above 0",
            lambda stage: "light" in stage.active_views,
        ),
        (["lid_external", "lid_internal"], "lid above 0", lambda stage: stage.lid),
        (["lid_instances"], "a two-stage detector", lambda _: has_instance_level),
        (["insd_nodes", "insd_window", "insd_negatives", "insd_temperature"], "insd above 0", lambda stage: stage.insd),
        ([*texture_keys, "lid_instances", "lid_formula"], "lid or insd above 0", lambda stage: stage.lid or stage.insd),
        (["information"], "a view other than heavy", lambda stage: set(stage.views) != {"heavy"}),
        (["hid", "hid_scale", "hid_flip", "hid_colour"], "a heavy view", has_heavy_view),
        (["hid_scale"], "scale= to be unset", lambda stage: "scale" not in stage.bound_keys),
        (["hid_flip"], "fliplr= to be unset", lambda stage: "fliplr" not in stage.bound_keys),
        (["mosaic", "focus", "fliplr", "flipud", "degrees", "source_zoom"], "a plain or heavy view", has_mosaic_view),
        (["close_mosaic"], "mosaic above 0", lambda stage: stage.mosaic and has_mosaic_view(stage)),
        (["relight", "paste", "source_zoom"], "source images", lambda stage: "source" in stage.streams),
        (
            PseudoLabelConfig.model_fields.keys() - {"max_det"},
            "unlabelled images",
            lambda stage: stage.uses_pseudo_labels,
        ),
        (["pseudo_soft"], "a detector that learns soft labels", lambda _: detector.learns_soft_labels),
        (["backbone_lr", "freeze_stem"], "pretrained weights", lambda _: pretrained),
        (["class_lr"], "a detector that lists its class layers", lambda _: detector.list_class_layers()),
        (["sgd_loss"], "optimizer=SGD", lambda stage: stage.optimizer == "SGD"),
        (["ema_span"], "ema= to be unset", lambda stage: stage.ema is None),
        (["warmup"], "warmup_epochs= to be unset", lambda stage: stage.warmup_epochs is None or stage.produces_labels),
    ]
    return [Requirement(*row) for row in rows]


def _explain_unused_key(key: str, stages: list[Stage], requirements: list[Requirement]) -> str | None:
    for requirement in (requirement for requirement in requirements if key in requirement.keys):
        if not (stages := list(filter(requirement.is_met, stages))):
            return f"it needs {requirement.description}"
    is_read = any(key in (stage.labeller_keys if stage.produces_labels else stage.detector_keys) for stage in stages)
    return None if is_read else "they do not read it"


def find_unused_keys(config: TrainConfig, stages: list[Stage], detector: Detector, pretrained: bool) -> dict[str, str]:
    """Find the explicit keys of `config` that affect none of `stages`.

    Args:
        config: The run's keys.
        stages: The stages that run.
        detector: The initial model.
        pretrained: Whether `detector` has pretrained weights.

    Returns:
        A one-line message for each such key, by `KEY` or `STAGE.KEY`. It is empty if the value turns something
        off, since that is the behaviour anyway.
    """
    requirements, messages = _list_requirements(detector, pretrained), {}

    def check_key(full_key: str, value: Any, candidates: list[Stage]) -> None:
        key, names = full_key.rpartition(".")[2], ", ".join(stage.name for stage in candidates or stages)
        prefix = f"{full_key}={format_value(value)} has no effect"
        if not candidates:
            messages[full_key] = f"{prefix}: with this data and model, the stages are {names}."
            return
        if key in LENGTH_AND_SELECTION_KEYS:
            return
        is_off = not getattr(candidates[0], key, None)
        if reason := _explain_unused_key(key, candidates, requirements):
            messages[full_key] = "" if is_off else f"{prefix} on the stages ({names}): {reason}."

    for key, value in config.dump_explicit_values().items():
        if key in StageConfig.model_fields:
            if candidates := [stage for stage in stages if key not in config.stages.get(stage.name, {})]:
                check_key(key, value, candidates)
            elif value and key not in LENGTH_AND_SELECTION_KEYS:
                messages[key] = f"{key}={format_value(value)} has no effect: STAGE.{key}= replaces it in every stage."
    for name, keys in config.stages.items():
        for key, value in keys.items():
            check_key(f"{name}.{key}", value, [stage for stage in stages if stage.name == name])
    if "sampling" in config.model_fields_set and config.sampling != "stratified" and not config.samples:
        messages["sampling"] = f"sampling={config.sampling} has no effect: it needs samples=."
    return messages


def report_unused_keys(messages: dict[str, str]) -> None:
    """Raise `YolonsaError` for the first of `find_unused_keys`' `messages`, or log those that need a warning only."""
    for key, message in messages.items():
        if message and key.rpartition(".")[2] not in LABELLER_RESOURCE_KEYS:
            raise YolonsaError(f"{message} Remove it.")
    for message in filter(None, messages.values()):
        logger.warning(message)
