"""The arguments and the model of a call to Ultralytics' `Model.train`. `config/ultralytics_keys.py` checks the keys."""

import inspect
from typing import Any

import torch
from ultralytics import YOLO

from yolonsa.errors import YolonsaError


def find_train_call() -> tuple[Any, dict[str, Any]] | None:
    """Find the `Model.train` call that is constructing a trainer.

    `Model.train` merges the caller's keywords with the checkpoint's `imgsz` and `single_cls` and with a default
    dataset. The merged dictionary does not say which keys the caller gave, so they are read from the call itself.

    Returns:
        The `Model` and the keywords of its `train` call, or None if the trainer is constructed directly.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not YOLO.train.__code__:
        frame = frame.f_back
    return (frame.f_locals["self"], dict(frame.f_locals["kwargs"])) if frame else None


def get_initial_model_path(model: Any) -> str:
    """Name the file that holds a `Model`'s architecture and weights, from which every rank and a resumed run start.

    Args:
        model: An Ultralytics `Model`.

    Returns:
        A value for `model=`.

    Raises:
        YolonsaError: If the weights in memory are not those of the file.
    """
    if not model.ckpt:
        return str(model.overrides["model"])
    if path := getattr(model.model, "pt_path", None):
        actual, expected = model.model.state_dict(), YOLO(path).model.state_dict()
        if actual.keys() == expected.keys() and all(torch.equal(actual[key].cpu(), expected[key]) for key in actual):
            return str(path)
    raise YolonsaError(
        f"The weights in memory differ from {model.overrides['model']}, and AdaptationTrainer starts from a file. "
        "Call model.save('initial.pt') and train YOLO('initial.pt')."
    )
