"""Stage keys of the plain and heavy views. The light view's keys are in `consistency`."""

from typing import Annotated, Literal

from pydantic import Field

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import Fraction, NonNegativeFloat, ScaleFactor


class SharedViewConfig(BaseConfig):
    """Augmentations that are not specific to one view."""

    mosaic: Fraction = Field(1.0, description="probability that a plain or heavy view is a mosaic of four images")
    focus: Fraction = Field(0.5, description="probability that a crop is positioned on an object")
    flipud: Fraction = Field(0.0, description="probability of a vertical flip")
    degrees: Annotated[float, Field(ge=0, le=180)] = Field(0.0, description="maximum rotation, in either direction")
    translate: Fraction | None = Field(
        None, description="maximum shift, as a fraction of the image; by default the zoomed image is placed at random"
    )
    relight: Fraction = Field(0.0, description="probability of matching a source image's lighting to the target's")


class DetectorViewConfig(BaseConfig):
    """Augmentations that a labeller stage does not use."""

    close_mosaic: NonNegativeFloat = Field(0.0, description="final epochs of a detector stage that have no mosaic")
    paste: Fraction = Field(0.0, description="probability of replacing a source image by source objects on a photo")
    source_zoom: Annotated[float, Field(ge=0.1, le=10)] | Literal["auto"] = Field(
        1.0, description="extra zoom of source images in a plain or heavy view; auto: to the target's object size"
    )
    crop: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = Field(
        1.0,
        description="side of a view, as a fraction of the image's; auto: from the object sizes under time= on a CPU",
    )


class PlainViewConfig(BaseConfig):
    """Ultralytics' standard augmentations. The defaults are the plain view's; the user's values bind every view."""

    scale: Annotated[float, Field(ge=0, lt=1)] = Field(0.5, description="zoom from 1 - scale to 1 + scale")
    fliplr: Fraction = Field(0.5, description="probability of a horizontal flip")
    hsv_h: Fraction = Field(0.015, description="maximum hue shift, in turns")
    hsv_s: Fraction = Field(0.7, description="maximum relative change of saturation")
    hsv_v: Fraction = Field(0.4, description="maximum relative change of brightness")


class HeavyViewConfig(BaseConfig):
    """The heavy view (high-intensity disturbance) and the weight of its detection loss."""

    hid: NonNegativeFloat = Field(1.0, description="weight of the heavy view's detection loss (Eq. 4); 0 disables it")
    hid_scale: ScaleFactor = Field(3.5, description="heavy view: maximum zoom, in or out")
    hid_flip: bool = Field(True, description="heavy view: flip horizontally with probability 0.5")
    hid_colour: Fraction = Field(1.0, description="heavy view: strength of colour and texture changes")
