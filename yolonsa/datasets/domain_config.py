"""The keys of one domain in a data file."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from yolonsa.config import BaseConfig, Text
from yolonsa.errors import YolonsaError

SplitName = Literal["train", "val", "test"]


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _parse_class_list(value: Any) -> Any:
    """Ultralytics writes classes as a list, or as a mapping from ids."""
    if isinstance(value, dict):
        by_id = {str(index): name for index, name in value.items()}
        if set(by_id) != set(map(str, range(len(value)))):
            raise YolonsaError(f"names: the ids should run from 0 to {len(value) - 1} without a gap.")
        value = [by_id[str(index)] for index in range(len(value))]
    if not isinstance(value, list):
        return value
    if any(isinstance(name, bool) or name is None for name in value):
        raise YolonsaError("names: YAML reads a bare yes, no, on, off or null as no text at all. Put it in quotes.")
    return [str(name).strip() for name in value]


Texts = Annotated[list[Text], BeforeValidator(_wrap_in_list)]
ClassList = Annotated[list[str], BeforeValidator(_parse_class_list)]


class DomainConfig(BaseConfig):
    """The location, format and class mapping of one domain."""

    format: Text = Field("yolo", description="how the labels are stored")
    path: Text = Field(".", description="the dataset's directory")
    train: Texts | None = Field(None, description="training split: one or several directories, lists or label files")
    val: Texts | None = Field(None, description="validation split; left out, one is held out of train; [] for none")
    test: Texts | None = Field(None, description="test split: never trained on, and scored by val split=test")
    weight: float = Field(1.0, gt=0, description="one of several sources: how often each of its images is drawn")
    corrections: Texts = Field([], description="output directories of label pick=N, whose edited labels are added")
    background: bool | None = Field(None, description="whether empty labels mean background, or not yet labelled")
    images: Text | None = Field(None, description="directory of the images, where it is not the format's usual one")
    names: ClassList | str | None = Field(None, description="the dataset's classes in id order, or a file of them")
    classes: dict[Text, Text] | None = Field(None, description="dataset class names, mapped onto names")
    ignore: Texts = Field([], description="dataset class names that mark ignore regions")
    only: dict[str, Texts] = Field({}, description="bdd100k: image attributes to keep, such as timeofday: daytime")
    variant: Text = Field("", description="cityscapes: text that an image's name must hold, such as beta_0.02.")
    counts: dict[SplitName, int] = Field({}, description="published image counts; a copy that differs is reported")
    help: str = Field("", description="shown when the dataset is missing: where to get it, and its layout")
