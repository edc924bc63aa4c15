"""Expansion of value lists into trials. A trial is one training run; a setting is a trial without its seed."""

import os
import re
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Self

import yaml

from yolonsa.config import TrainConfig, parse_train_config
from yolonsa.engine.pipeline.manifest import RESUME_MUTABLE_KEYS
from yolonsa.errors import YolonsaError, build_unknown_name_error
from yolonsa.experiments.sweep.keys import SweepConfig
from yolonsa.files import read_yaml, write_text

FORMAT = 1
MAX_TRIALS = 1000
DEFAULT = "default"
PATH_PREDICATES = {
    "data": os.path.isfile,
    "model": os.path.isfile,
    "scheme": os.path.isfile,
    "target": os.path.exists,
    "root": os.path.exists,
}

Grid = dict[str, list[str]]


@dataclass(frozen=True)
class Trial:
    """One training run of a sweep. `setting` maps each key that varies, except `seed`, to its value as text."""

    setting: dict[str, str]
    config: TrainConfig

    @property
    def label(self) -> str:
        """The name of the setting in tables and reports."""
        return format_setting_label(self.setting)


def format_setting_label(setting: dict[str, str]) -> str:
    """Format `setting` as in "ycvr samples=500", omitting keys that have their default value."""
    parts = [value if key == "scheme" else f"{key}={value}" for key, value in setting.items() if value != DEFAULT]
    return " ".join(parts) or DEFAULT


@dataclass(frozen=True)
class SweepDefinition:
    """The content of a sweep file: the control, and grids that each expand to the product of their values."""

    grids: list[Grid]
    control: str | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the sweep file at `path`. Its top-level training keys apply to every grid."""
        common_keys = read_yaml(path)
        if (version := common_keys.pop("format", FORMAT)) != FORMAT:
            raise YolonsaError(f"{path} has format {version}, and this version of yolonsa reads format {FORMAT}.")
        control, grids = SweepConfig(control=common_keys.pop("control", None)).control, common_keys.pop("grids", [{}])
        if not (isinstance(grids, list) and grids and all(isinstance(grid, dict) for grid in grids)):
            raise YolonsaError(f"{path}: 'grids' must be a list of 'key: values' mappings.")
        for key in SweepConfig.model_fields.keys() & set(common_keys).union(*grids):
            raise YolonsaError(f"{path}: give {key}= on the command line, not in the file.")
        return cls([_parse_grid(common_keys | grid) for grid in grids], control)

    def save(self, path: Path) -> None:
        """Write a sweep file that `load` restores to an equal definition."""
        content = {"format": FORMAT, "control": self.control, "grids": self.grids}
        write_text(path, yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True))

    def apply_overrides(self, keys: dict[str, Any], control: str | None) -> Self:
        """Return a copy with `keys` applied: a subset of the listed values filters the grids, others replace them."""
        grids = self.grids
        for key, values in _parse_grid(keys).items():
            is_subset = set(values) <= {value for grid in grids for value in grid.get(key, [])}
            grids = [
                grid | {key: [value for value in values if not is_subset or value in grid.get(key, values)]}
                for grid in grids
            ]
        return type(self)([grid for grid in grids if all(grid.values())], control or self.control)

    def list_trials(self) -> list[Trial]:
        """Return every distinct trial, each with a validated configuration."""
        trial_count = sum(prod(map(len, grid.values())) for grid in self.grids)
        if not 0 < trial_count <= MAX_TRIALS:
            raise YolonsaError(f"The values expand to {trial_count:,} trials; the limit is 1 to {MAX_TRIALS:,}.")
        rows = [dict(zip(grid, values, strict=True)) for grid in self.grids for values in product(*grid.values())]
        keys = sorted(dict.fromkeys(key for row in rows for key in row), key=lambda key: key != "scheme")
        listed = {key: {row.get(key, DEFAULT) for row in rows} for key in keys if key != "seed"}
        display_values = {key: _shorten_paths(values) for key, values in listed.items() if len(values) > 1}
        trials: dict[str, Trial] = {}
        for row in rows:
            config = parse_train_config({key: value for key, value in row.items() if value != DEFAULT})
            setting = {key: shortened[row.get(key, DEFAULT)] for key, shortened in display_values.items()}
            trials.setdefault(compute_config_identity(config), Trial(setting, config))
        return list(trials.values())


def compute_config_identity(config: TrainConfig) -> str:
    """Return a string that is equal for configurations that differ only in `RESUME_MUTABLE_KEYS`."""
    values = {"seed": config.seed} | config.dump_explicit_values()
    return yaml.safe_dump({key: value for key, value in values.items() if key not in RESUME_MUTABLE_KEYS})


def assign_controls(trials: list[Trial], control: str | None) -> dict[str, str]:
    """Assign each setting the control that differs from it in one key, or else in the fewest keys.

    Args:
        trials: The trials of the sweep.
        control: The value of `control=`. None selects the first value of the first key that varies.

    Returns:
        The label of each setting that is not a control, mapped to the label of its control.
    """
    settings = list({trial.label: trial.setting for trial in trials}.values())
    choices = {f"{key}={setting[key]}": (key, setting[key]) for key in settings[0] for setting in settings}
    if not choices:
        if control:
            raise YolonsaError(f"control={control} requires a key with several values, such as scheme=ycvr,ycsvr.")
        return {}
    matches = [pair for text, pair in choices.items() if not control or control in (text, pair[1])]
    if not matches:
        raise build_unknown_name_error("control", str(control), choices)
    if control and len(matches) > 1:
        raise YolonsaError(f"control={control} matches several keys. Name one, as in control={'='.join(matches[0])}.")
    key, value = matches[0]
    candidates = [setting for setting in settings if setting[key] == value]
    used_labels = {
        format_setting_label(_find_nearest_setting(candidates, setting))
        for setting in settings
        if setting[key] != value
    }
    # An unused candidate is itself compared with a control, as in a sweep that changes one key at a time.
    candidates = [candidate for candidate in candidates if format_setting_label(candidate) in used_labels]
    return {
        format_setting_label(setting): format_setting_label(_find_nearest_setting(candidates, setting))
        for setting in settings
        if setting not in candidates
    }


def _find_nearest_setting(candidates: list[dict[str, str]], setting: dict[str, str]) -> dict[str, str]:
    return max(candidates, key=lambda candidate: len(candidate.items() & setting.items()))


def _parse_grid(keys: dict[str, Any]) -> Grid:
    grid: Grid = {}
    for key, raw_value in keys.items():
        if (
            key == "stages"
            and isinstance(raw_value, dict)
            and all(isinstance(overrides, dict) for overrides in raw_value.values())
        ):
            grid |= _parse_grid(
                {f"{stage}.{name}": value for stage in raw_value for name, value in raw_value[stage].items()}
            )
        else:
            grid[str(key)] = _parse_values(str(key), raw_value)
    return grid


def _parse_values(key: str, raw_value: Any) -> list[str]:
    """Return the distinct values of `key` as text. Paths become absolute, for other working directories."""
    exists = PATH_PREDICATES.get(key, lambda _: False)
    if isinstance(raw_value, str) and not exists(raw_value):
        raw_value = [part.strip() for part in re.split(r",(?![^\[\]]*\])", raw_value)]  # not within brackets
    listed = raw_value[: MAX_TRIALS + 1] if isinstance(raw_value, list | tuple | range) else [raw_value]
    values = [_format_value(key, value) for value in listed]
    if not values or "" in values:
        raise YolonsaError(f"{key}= has an empty value. Write lists with no spaces, as in seed=0,1,2.")
    if key == "device":
        return [",".join(values)]
    return list(dict.fromkeys(os.path.abspath(value) if exists(value) else value for value in values))


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        if key == "classes" or (key.endswith("freeze") and any(isinstance(item, int) for item in value)):
            return f"[{','.join(map(str, value))}]"
        return "+".join(map(str, value)) or "none"  # the parts of one freeze=
    return DEFAULT if value is None else str(value)


def _shorten_paths(values: set[str]) -> dict[str, str]:
    """Map each value to its display text, removing the common parent directory from paths."""
    paths = [value for value in values if os.path.isabs(value)]
    common_directory = os.path.commonpath([os.path.dirname(path) for path in paths]) if paths else ""
    shortened = {value: os.path.relpath(value, common_directory) if value in paths else value for value in values}
    return shortened if len(set(shortened.values())) == len(values) else {value: value for value in values}
