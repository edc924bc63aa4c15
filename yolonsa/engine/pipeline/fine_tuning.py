"""The defaults of a stage that starts from a trained detector. At those for new weights, two steps can erase it."""

from typing import Any

from yolonsa.schemes import Stage

TRAINED_LR_FACTOR, GENERAL_LR_FACTOR = 0.3, 0.05
CLASS_LR = 10.0


def apply_fine_tuning_defaults(stage: Stage, model_lr0: float, is_general: bool) -> Stage:
    """Return `stage` with a lower learning rate and fixed BatchNorm statistics. Its explicit keys take precedence.

    Args:
        stage: It is unchanged if it selects a learning rate, as a stored plan does, or has `fine_tuning: false`.
        model_lr0: The architecture's learning rate for new weights.
        is_general: Whether the detector has every class of the data and others, so that small updates suffice.
    """
    if not stage.fine_tuning or stage.produces_labels or "lr0" in stage.model_fields_set or stage.optimizer == "SGD":
        return stage
    defaults: dict[str, Any] = {"freeze_bn": True, "lr0": GENERAL_LR_FACTOR * model_lr0}
    if not is_general:
        defaults |= {"lr0": TRAINED_LR_FACTOR * model_lr0, "class_lr": CLASS_LR, "optimizer": "Muon"}
        defaults["pseudo_box"] = 0.0  # a detector's own boxes on the photos drift from the true labels' convention
    return stage.model_copy(update={key: defaults[key] for key in defaults.keys() - stage.model_fields_set})
