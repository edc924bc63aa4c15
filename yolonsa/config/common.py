"""Keys that several verbs share."""

from pydantic import Field

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import DeviceText, Text


class DataConfig(BaseConfig):
    """Keys that locate the source and target domains."""

    data: Text | None = Field(None, description="data file: a path, or a built-in name such as vwppe.yaml")
    target: Text | None = Field(None, description="target domain: an image directory, or an Ultralytics data file")
    root: Text | None = Field(None, description="overrides the base directory of the data file's paths")


class VerbosityConfig(BaseConfig):
    """The key that silences a verb."""

    verbose: bool = Field(True, description="False prints errors only")


class DeviceConfig(VerbosityConfig):
    """The key that selects the compute device."""

    device: DeviceText | None = Field(None, description="cpu, 0, 0,1 or mps; by default the first GPU, else the CPU")


class OutputConfig(BaseConfig):
    """Keys that name the output directory, PROJECT/NAME."""

    project: Text = Field("runs", description="parent directory of the results")
    name: Text | None = Field(None, description="subdirectory of project; by default the verb, numbered if it exists")
