"""Stage keys for training on unlabelled target images."""

from pydantic import Field

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import Fraction, NonNegativeFloat, PositiveInt


class InformationConfig(BaseConfig):
    """SHOT's information maximisation loss."""

    information: NonNegativeFloat = Field(0.0, description="weight of SHOT's information maximisation loss")


class PseudoLabelConfig(BaseConfig):
    """Thresholds that convert detections into pseudo-labels."""

    pseudo_conf: Fraction | None = Field(
        None, description="pseudo-label score threshold; by default adaptive per class"
    )
    pseudo_band: Fraction = Field(
        0.5, description="boxes between this fraction of the threshold and the threshold are ignored"
    )
    pseudo_soft: bool = Field(False, description="an Ultralytics YOLO uses those boxes as soft targets instead")
    max_det: PositiveInt | None = Field(
        None, description="maximum pseudo-labels, and scored detections, per image; by default it follows the data"
    )
    pseudo_box: Fraction = Field(
        1.0, description="an Ultralytics YOLO's box-loss weight of pseudo-labels, in a stage that also has true labels"
    )
