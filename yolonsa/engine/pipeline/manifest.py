"""A run's config.yaml: the requested keys and the resulting plan, which a resumed run follows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import yaml

from yolonsa.config import BaseConfig, TrainConfig, parse_train_config
from yolonsa.datasets.fingerprints import LEGACY_FINGERPRINT_LENGTH
from yolonsa.engine.training.stage_store import ALGORITHM_VERSION, UNVERSIONED_ALGORITHM
from yolonsa.errors import YolonsaError
from yolonsa.files import read_yaml, write_text
from yolonsa.schemes import Scheme, Stage

FORMAT = 1
# Keys that do not affect the result, so a resumed run may change them.
RESUME_MUTABLE_KEYS = {
    *("device", "save_seconds", "cache_gb", "compile", "project", "name", "resume", "workers", "verbose"),
    *("tensorboard", "mlflow", "wandb", "step_graph"),
}
# Keys that hold either a path or a built-in name, each with the test that its loader applies to tell them apart.
PATH_PREDICATES: dict[str, Callable[[Path], bool]] = {
    "data": lambda path: path.is_file() or any(path.glob("data*.yaml")),
    "target": Path.exists,
    "model": Path.is_file,
    "foundation": Path.is_dir,
    "labeller": Path.exists,
}


class StageSeconds(NamedTuple):
    """A stage's estimated duration: the steps that `time=` may rescale, and the other work."""

    scalable: float
    fixed: float


@dataclass(frozen=True)
class Manifest:
    """Everything that resuming needs besides the stages' stored states.

    Attributes:
        config: The run's keys, with paths as the user gave them.
        scheme: Only the stages that run, each with `steps` set.
        stage_keys: The name of each stage's directory.
        fingerprints: Hashes of the data and the model file, by name.
        working_directory: The directory that relative paths in `config` and `scheme` start from.
        algorithm_version: The `ALGORITHM_VERSION` that trains the unfinished stages.
        notes: Lines for the run's notes that must survive a further resume.
        stage_seconds: The estimates by stage name, in order. It is empty if the stages keep their planned steps.
        spent_seconds: The part of `time=` that earlier processes have used.
    """

    config: TrainConfig
    scheme: Scheme
    stage_keys: list[str]
    fingerprints: dict[str, str]
    working_directory: Path
    algorithm_version: int = ALGORITHM_VERSION
    notes: tuple[str, ...] = ()
    stage_seconds: dict[str, StageSeconds] = field(default_factory=dict)
    spent_seconds: float = 0.0

    def save(self, run_directory: Path) -> None:
        """Write config.yaml atomically."""
        values = {
            "format": FORMAT,
            "algorithm_version": self.algorithm_version,
            "notes": list(self.notes),
            "keys": {key: value for key, value in self.config.dump_explicit_values().items() if key != "resume"},
            "defaults": self.config.model_dump(mode="json", include={"scheme", "model", "imgsz", "seed", "sampling"}),
            "started_in": str(self.working_directory),
            "fingerprints": self.fingerprints,
            "stage_keys": self.stage_keys,
            "stage_seconds": {name: list(seconds) for name, seconds in self.stage_seconds.items()},
            "spent_seconds": self.spent_seconds,
            "plan": self.scheme.model_dump(mode="json"),
        }
        write_text(run_directory / "config.yaml", yaml.safe_dump(values, sort_keys=False, default_flow_style=None))

    @classmethod
    def load(cls, run_directory: Path, requested_config: TrainConfig) -> Self | None:
        """Read config.yaml, or return None if the run was stopped before it wrote one.

        Args:
            run_directory: The run's output directory.
            requested_config: The keys given with `resume=`. Those in `RESUME_MUTABLE_KEYS` replace the stored values.

        Raises:
            YolonsaError: Another explicit key differs from its stored value, or the file has an unknown format.
        """
        path = run_directory / "config.yaml"
        if not path.is_file():
            return None
        values = read_yaml(path)
        if values.get("format") != FORMAT or not isinstance(values.get("plan"), dict):
            raise YolonsaError(f"{run_directory} is not a run that this version of yolonsa can resume.")
        stored_keys, requested_keys = values["defaults"] | values["keys"], requested_config.dump_explicit_values()
        stored_values = parse_train_config(stored_keys).model_dump(mode="json")
        for key in requested_keys.keys() - RESUME_MUTABLE_KEYS:
            if str(requested_keys[key]) != str(stored_values[key]):
                raise YolonsaError(
                    f"{run_directory} was started with {key}={stored_values[key]}, got {key}={requested_keys[key]}. "
                    "Omit the key to resume, or start a new run."
                )
        overrides = {key: value for key, value in requested_keys.items() if key in RESUME_MUTABLE_KEYS}
        return cls(
            parse_train_config(stored_keys | overrides),
            Scheme.model_validate(values["plan"]),
            values["stage_keys"],
            values["fingerprints"],
            Path(values["started_in"]),
            values.get("algorithm_version", UNVERSIONED_ALGORITHM),
            tuple(values.get("notes", ())),
            {name: StageSeconds(*seconds) for name, seconds in values.get("stage_seconds", {}).items()},
            values.get("spent_seconds", 0.0),
        )

    def resolve_paths(self) -> tuple[TrainConfig, Scheme]:
        """Return `config` and `scheme` with an absolute path for each value that exists in `working_directory`."""

        def resolve_values[Config: BaseConfig](config: Config) -> Config:
            values = config.model_dump(include=set(PATH_PREDICATES), exclude_none=True)
            paths = {key: self.working_directory / value for key, value in values.items()}
            return config.model_copy(
                update={key: str(path) for key, path in paths.items() if PATH_PREDICATES[key](path)}
            )

        stages = [resolve_values(stage) for stage in self.scheme.stages]
        return resolve_values(self.config), self.scheme.model_copy(update={"stages": stages})

    def replace_stage(self, new_stage: Stage) -> Self:
        """Return a copy with `new_stage` substituted for the stage of the same name."""
        stages = [new_stage if stage.name == new_stage.name else stage for stage in self.scheme.stages]
        return replace(self, scheme=self.scheme.model_copy(update={"stages": stages}))

    @property
    def has_legacy_fingerprints(self) -> bool:
        """Whether release 0.3.0 computed `fingerprints`, from modification times instead of content."""
        return len(self.fingerprints.get("source val", "")) == LEGACY_FINGERPRINT_LENGTH

    def verify_fingerprints(self, fingerprints: dict[str, str]) -> None:
        """Raise `YolonsaError` if any of `fingerprints` differs from the stored one."""
        # The model is first: a change of the classes also changes the labels' fingerprints.
        for name in sorted(fingerprints, key=lambda name: name != "model"):
            if self.fingerprints.get(name) != fingerprints[name]:
                subject = "class names or the file of model=" if name == "model" else f"{name} images or labels"
                raise YolonsaError(f"The {subject} changed since this run started. Restore them, or start a new run.")
