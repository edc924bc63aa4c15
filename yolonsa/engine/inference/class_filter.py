"""Applies `classes=` and a `conf=` by class to a backend's candidates, before NMS."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from yolonsa.class_names import normalise_name
from yolonsa.config.field_types import DEFAULT_CONF, OTHER_CLASSES, Thresholds
from yolonsa.engine.inference.predictor import InferenceBackend
from yolonsa.errors import YolonsaError, build_unknown_name_error


def find_class_index(name_or_index: str | int, names: list[str]) -> int:
    """Return the index in `names` of a class that is given by name or by index. A name takes precedence."""
    indices = {str(index): index for index in range(len(names))}
    if isinstance(name_or_index, str):
        indices |= {normalise_name(name): index for index, name in enumerate(names)}
    if (key := normalise_name(str(name_or_index))) in indices:
        return indices[key]
    if key.lstrip("-").isdigit():
        raise YolonsaError(f"There is no class {key}: the class indices are 0 to {len(names) - 1}.")
    raise build_unknown_name_error("class", str(name_or_index), names)


def resolve_thresholds(conf: Thresholds, names: list[str], suggested: dict[str, float]) -> list[float]:
    """Return the threshold of each of `names` for a value of `conf=`. "auto" selects the model's `suggested` values."""
    if isinstance(conf, str):
        if not suggested:
            raise YolonsaError(
                "conf=auto requires stored thresholds, and this model has none: they come from labelled val images "
                "in train or export. Pass a number, or the values that val prints."
            )
        return [suggested[name] for name in names]
    if not isinstance(conf, dict):
        return [conf] * len(names)
    by_index = {find_class_index(key, names): value for key, value in conf.items() if key != OTHER_CLASSES}
    return [by_index.get(index, conf.get(OTHER_CLASSES, DEFAULT_CONF)) for index in range(len(names))]


def validate_thresholds(thresholds: list[float], backend: InferenceBackend) -> None:
    """Raise `YolonsaError` if one of `thresholds` is below the one that an export applies itself."""
    for name, threshold, embedded in zip(backend.names, thresholds, backend.embedded_conf or [], strict=False):
        if threshold < embedded:
            raise YolonsaError(
                f"conf={threshold} for '{name}' is below the conf={embedded} that this export embeds. "
                "Raise conf=, or export with a lower one."
            )


def filter_classes(
    backend: InferenceBackend, thresholds: list[float], classes: Sequence[str | int] | None = None
) -> InferenceBackend:
    """Return a backend that sets every score to 0 unless it exceeds its class's threshold.

    Args:
        backend: The model.
        thresholds: One for each class.
        classes: The names or indices of the classes to keep. None keeps all.

    Returns:
        The filtered backend.
    """
    if classes is not None:
        indices = {find_class_index(key, backend.names) for key in classes}
        thresholds = [threshold if index in indices else 1 for index, threshold in enumerate(thresholds)]

    def compute_candidates(images: Tensor) -> Tensor:
        candidates = backend.predict_candidates(images, min(thresholds)).to(dtype=images.dtype, copy=True)
        candidates[:, 4:] *= candidates[:, 4:] > candidates.new_tensor(thresholds)[:, None]
        return candidates

    return replace(backend, candidates=compute_candidates)
