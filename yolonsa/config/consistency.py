"""Stage keys of the light view and of the losses computed on it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import FloatList, Fraction, NonNegativeFloat, PositiveFloat, PositiveInt, ScaleFactor
from yolonsa.errors import YolonsaError


class ConsistencyConfig(BaseConfig):
    """The light view (low-intensity disturbance), its consistency losses and the contrastive loss."""

    lid: NonNegativeFloat = Field(1.0, description="weight of the light view's consistency loss (Eq. 5 and 7)")
    lid_external: NonNegativeFloat = Field(1.0, description="weight within lid of the prediction term (Eq. 5)")
    lid_internal: NonNegativeFloat = Field(0.01, description="weight within lid of the feature term (Eq. 7)")
    lid_instances: NonNegativeFloat = Field(1.0, description="weight of the instance level, in a detector that has one")
    lid_formula: Literal["normalised", "paper"] = Field(
        "normalised", description="normalised: squared errors of normalised values; paper: Eq. 5 and 7 as printed"
    )
    lid_share: Annotated[float, Field(gt=0, le=1)] = Field(0.25, description="fraction of a batch given a light view")
    lid_scale: ScaleFactor = Field(1.5, description="light view: maximum zoom")
    lid_shift: NonNegativeFloat = Field(0.25, description="light view: maximum translation, in strides")
    lid_colour: Fraction = Field(0.5, description="light view: strength of colour and texture changes")
    texture_window: PositiveInt = Field(5, description="window size for measuring local smoothness (Eq. 8)")
    texture_bounds: FloatList = Field([1.3, 1.6], description="bounds between texture levels, joined by + (Eq. 10)")
    texture_weights: FloatList = Field(
        [0.0, 0.1, 1.0], description="weight of each texture level, smoothest first, joined by +"
    )
    peak_window: PositiveInt = Field(7, description="window size for sampling local maxima (Eq. 11)")
    insd: NonNegativeFloat = Field(0.2, description="weight of the contrastive loss (Eq. 16)")
    insd_nodes: PositiveInt = Field(16, description="object nodes, and background nodes, per feature map and image")
    insd_window: PositiveInt = Field(1, description="side of the window of cells that one node averages")
    insd_negatives: PositiveInt = Field(2, description="hardest background nodes used as negatives for each node")
    insd_temperature: PositiveFloat = Field(1.0, description="temperature of the contrastive softmax (Eq. 17)")

    @model_validator(mode="after")
    def _validate_texture_levels(self) -> Self:
        bounds, weights = self.texture_bounds, self.texture_weights
        if bounds != sorted(bounds):
            raise YolonsaError(f"texture_bounds must be ascending, got {bounds}.")
        if len(weights) != len(bounds) + 1:
            raise YolonsaError(
                f"texture_weights must have {len(bounds) + 1} values for texture_bounds={bounds}, got {weights}."
            )
        return self
