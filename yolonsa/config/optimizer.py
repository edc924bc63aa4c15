"""Stage keys of the training loop."""

from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, model_validator

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import Fraction, NonNegativeFloat, PositiveFloat, PositiveInt

DEFAULT_BATCH_MEMORY = 0.6  # the fraction that batch=-1 means in Ultralytics
OptimizerName = Literal["AdamW", "Muon", "SGD", "auto"]


def _restore_letter_case(value: Any) -> Any:
    return next((name for name in get_args(OptimizerName) if name.lower() == str(value).lower()), value)


class OptimizerConfig(BaseConfig):
    """Stage length, batch size, optimiser, learning-rate schedule and weight averaging."""

    epochs: PositiveFloat | None = Field(None, description="passes over the stage's first stream")
    steps: PositiveInt | None = Field(None, description="optimiser steps; overrides epochs and time")
    batch: Annotated[int, Field(ge=2, le=4096)] = Field(
        16, description="images per step, summed over all devices; -1 means batch_memory=0.6"
    )
    batch_memory: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None, description="on a GPU, select the batch that fills this fraction of its memory"
    )
    optimizer: Annotated[OptimizerName, BeforeValidator(_restore_letter_case)] = Field(
        "AdamW", description="AdamW, Muon, SGD, or auto: Muon for a YOLO whose neck is untrained, else AdamW"
    )
    lr0: PositiveFloat | None = Field(None, description="peak learning rate; by default the model's, or 0.01 for SGD")
    lrf: Fraction = Field(0.02, description="final learning rate, as a fraction of lr0")
    cos_lr: bool = Field(False, description="decay the learning rate along a cosine instead of a line")
    sgd_loss: Literal["sum", "mean"] | None = Field(
        None,
        description="SGD: sum the batch's losses, with Nesterov momentum, as Ultralytics does; or mean, without it",
    )
    lr_scale: PositiveFloat = Field(1.0, description="multiplier of lr0")
    backbone_lr: NonNegativeFloat = Field(1.0, description="learning-rate multiplier of a pretrained backbone")
    class_lr: PositiveFloat = Field(1.0, description="learning-rate multiplier of the layers that output class scores")
    freeze_bn: bool = Field(False, description="normalise with the stored BatchNorm statistics, and keep them fixed")
    freeze_stem: bool = Field(False, description="freeze a pretrained backbone's layers of stride 4 or less")
    momentum: Annotated[float, Field(gt=0, lt=1)] = Field(0.9, description="SGD's momentum, or AdamW's first beta")
    weight_decay: NonNegativeFloat = Field(0.0005, description="weight decay of filters and matrices")
    warmup: Fraction = Field(0.03, description="fraction of the steps used for learning-rate warm-up")
    warmup_epochs: NonNegativeFloat | None = Field(None, description="a detector stage's warm-up; overrides warmup")
    ema: Fraction | None = Field(None, description="the teacher's EMA decay per step; by default from ema_span")
    ema_span: Fraction = Field(
        0.05, description="fraction of the stage's steps that the teacher averages over; 0.15 if it pseudo-labels"
    )

    @model_validator(mode="before")
    @classmethod
    def _convert_automatic_batch(cls, values: Any) -> Any:
        """Replace Ultralytics' `batch=-1` and `batch=FRACTION` by `batch_memory`."""
        with suppress(TypeError, ValueError, KeyError, OverflowError):
            if (size := float(values["batch"])) == -1 or 0 < size < 1:
                others = {key: value for key, value in values.items() if key != "batch"}
                return others | {"batch_memory": DEFAULT_BATCH_MEMORY if size == -1 else size}
        return values
