"""The keys that `compare` and `sweep` add to those of `train`. `--help` imports this module, so it avoids torch."""

from typing import Any

from pydantic import Field

from yolonsa.config import BoolOrPath, OutputConfig, PositiveInt, Text, TrainConfig, VerbosityConfig


class SweepConfig(VerbosityConfig, OutputConfig):
    """Train every combination of the listed values, such as scheme=ycvr,ycsvr seed=0,1,2, and rank them."""

    cfg: Text | None = Field(None, description="sweep file: a path, or a built-in name such as vwppe-table1")
    control: Text | None = Field(None, description="VALUE or KEY=VALUE to compare with; by default the first listed")
    resume: BoolOrPath = Field(False, description="a sweep's directory, or True for PROJECT/NAME")
    cluster: Text | None = Field(None, description="local, or a Ray cluster's HOST:PORT; by default trials run in turn")
    parallel: PositiveInt | None = Field(
        None, description="concurrent trials on a cluster; by default one per GPU or per four cores"
    )


def split_sweep_keys(keys: dict[str, Any]) -> tuple[SweepConfig, dict[str, Any]]:
    """Split `keys` into the sweep's configuration and the training keys that it passes to its trials."""
    known_keys = {*SweepConfig.model_fields, *TrainConfig.model_fields, *(key for key in keys if "." in key)}
    keys = TrainConfig.select_known_keys(keys, known_keys)
    sweep_keys = {key: value for key, value in keys.items() if key in SweepConfig.model_fields}
    return SweepConfig(**sweep_keys), {key: value for key, value in keys.items() if key not in sweep_keys}
