"""Schemes: lists of stages in YAML, merged with the user's keys."""

from collections.abc import Set
from itertools import chain
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from yolonsa.config import (
    PARTS,
    PLUS_SEPARATED,
    BaseConfig,
    ConsistencyConfig,
    DetectorViewConfig,
    FoundationConfig,
    FrozenModules,
    HeavyViewConfig,
    InformationConfig,
    OptimizerConfig,
    Parts,
    PlainViewConfig,
    PositiveFloat,
    PseudoLabelConfig,
    SharedViewConfig,
    StageConfig,
    TrainConfig,
)
from yolonsa.errors import YolonsaError, build_unknown_name_error
from yolonsa.files import find_config_file, list_builtin_configs, read_yaml

Stream = Literal["source", "labelled", "unlabelled"]
# trained: model= is a trained detector. known: it has every class of the data, and others. labeller: labeller= is set.
RunFact = Literal["trained", "known", "labeller"]
DETECTOR_OPTIMIZER_KEYS = {"backbone_lr", "class_lr", "freeze_bn", "batch_memory", "warmup_epochs"}
COLOUR_KEYS = ("hsv_h", "hsv_s", "hsv_v")
PSEUDO_LABELLING_EMA_SPAN = 0.15  # shorter `ema_span` values cause confirmation bias in the pseudo-labels
# The second key overrides the first, unless the first is set with higher precedence.
OVERRIDING_KEYS = {"epochs": "steps", "batch": "batch_memory", "warmup": "warmup_epochs"}
MISSING_STREAM_MESSAGES = {
    "source": "labelled source images: give data=",
    "labelled": "labelled target images: give a target with labels and shots above 0, or try scheme=auto",
    "unlabelled": "unlabelled target images: give target=, a directory of photos",
}


class ClassAssignment(BaseConfig):
    """The planned labellers of one class."""

    labellers: dict[str, str] = Field(description="each labeller, with a trained model's name for the class")
    reason: str = Field("", description="the evidence for the choice")


class Stage(StageConfig):
    """One stage of a scheme. Other modules read its `uses_*` properties instead of comparing `trains` or `labels`."""

    name: Annotated[str, Field(pattern=r"^[\w-]+$")] = Field(description="names the stage's weights file and keys")
    streams: Annotated[dict[Stream, PositiveFloat], Field(min_length=1)] = Field(
        description="relative weight in each batch of source, labelled (target) and unlabelled (target) images"
    )
    views: Annotated[list[Literal["plain", "heavy", "light", "original"]], Field(min_length=1), PLUS_SEPARATED] = Field(
        ["plain"],
        description="the student's inputs, joined by +: plain, heavy (HID), light (LID and InsD), and original, "
        "which is not augmented and takes over the light view's detection loss",
    )
    trains: Literal["detector", "labeller"] = Field("detector", description="detector, or labeller")
    labellers: Annotated[list[Literal["initial", "foundation", "detector"]], Field(min_length=1), PLUS_SEPARATED] = (
        Field(["foundation"], description="a labeller stage's candidates: initial, foundation, detector, joined by +")
    )
    assignments: list[ClassAssignment] = Field([], description="written by the plan: the labellers of each class")
    step_changes: dict[int, int] = Field({}, description="written under time=: the stage's new length, by step")
    bound_keys: list[Literal["scale", "fliplr", "hsv_h", "hsv_s", "hsv_v"]] = Field(
        [], description="keys that bind all augmentations, and not only the plain view; by default those that you set"
    )
    labels: Literal["teacher", "labeller", "both"] = Field(
        "teacher",
        description="origin of pseudo-labels: the teacher at each step, the labeller, or both at the stage's start",
    )
    anchored: bool = Field(True, description="end the stage if a teacher that labels the photos drifts")
    carry: Parts = Field(
        "+".join(PARTS),
        validate_default=True,
        description="parts copied from the previous stage; the others are reset to the initial weights",
    )
    freeze: FrozenModules = Field([], description="frozen parts or layers, BatchNorm statistics included")
    fine_tuning: bool = Field(True, description="use the defaults for trained weights if model= is trained")
    share: PositiveFloat = Field(1.0, description="the stage's relative share of time=")
    when: list[list[Literal[Stream, RunFact]]] = Field(
        [], description="run only if a stream or fact of each inner list is present, and omit the empty streams"
    )
    unless: list[Literal[Stream, RunFact]] = Field([], description="run only if none of these is present")

    @model_validator(mode="after")
    def _validate_stage(self) -> Self:
        if set(PARTS) <= set(self.freeze):
            raise YolonsaError(f"Stage '{self.name}' freezes every part. Remove one from freeze=.")
        if self.name.lower() in ("best", "start"):
            raise YolonsaError(f"A stage cannot be named '{self.name}': the name is reserved for the run's files.")
        if not self.epochs and not self.steps:
            raise YolonsaError(f"Stage '{self.name}' has no length. Set epochs or steps.")
        if not all(0 < step < step_count for step, step_count in self.step_changes.items()):
            raise YolonsaError(f"step_changes must map each step to a greater length, got {self.step_changes}.")
        if self.views == ["heavy"] and not self.hid:
            raise YolonsaError(f"hid=0 leaves stage '{self.name}' with no view to train on. Try scheme=source.")
        if self.has_full_views and self.crop not in (1, "auto"):
            raise YolonsaError(f"crop={self.crop}: stage '{self.name}' has a light or original view. Set crop=1.")
        return self

    @property
    def produces_labels(self) -> bool:
        """Whether the stage's output is labels for later stages, and not detector weights."""
        return self.trains == "labeller"

    @property
    def labels_with_detector(self) -> bool:
        """Whether the plan assigns a class to the detector of the previous stage."""
        return any("detector" in assignment.labellers for assignment in self.assignments)

    @property
    def uses_target(self) -> bool:
        """Whether the stage trains on target images."""
        return set(self.streams) != {"source"}

    @property
    def uses_pseudo_labels(self) -> bool:
        """Whether the stage trains on the unlabelled stream."""
        return "unlabelled" in self.streams and not self.produces_labels

    @property
    def uses_teacher_labels(self) -> bool:
        """Whether the teacher labels the unlabelled stream at each step."""
        return self.uses_pseudo_labels and self.labels == "teacher"

    @property
    def uses_labeller_labels(self) -> bool:
        """Whether an earlier labeller stage labels the unlabelled stream."""
        return self.uses_pseudo_labels and not self.uses_teacher_labels

    @property
    def refines_labels(self) -> bool:
        """Whether the labeller's labels are first combined with the detector's predictions."""
        return self.uses_pseudo_labels and self.labels == "both"

    @property
    def uses_relighting(self) -> bool:
        """Whether source images are matched to the target's lighting."""
        return bool(self.relight) and "source" in self.streams

    @property
    def uses_pasting(self) -> bool:
        """Whether source objects are pasted on target images."""
        return bool(self.paste) and "source" in self.streams and not self.produces_labels

    @property
    def augments_with_target(self) -> bool:
        """Whether target images affect the source stream."""
        return self.uses_relighting or self.uses_pasting

    @property
    def active_views(self) -> list[str]:
        """The `views` that are built. A light view is omitted if it would only repeat another view's detection loss."""
        views: list[str] = [view for view in self.views if view != "heavy" or self.hid]
        is_redundant = "original" in views or ("heavy" in views and not self.information)
        return [view for view in views if view != "light" or self.lid or self.insd or not is_redundant]

    @property
    def uses_teacher(self) -> bool:
        """Whether the teacher contributes to the loss."""
        return self.uses_teacher_labels or "light" in self.active_views

    @property
    def has_full_views(self) -> bool:
        """Whether a view spans the whole image. All views have one shape, so none can then be cropped."""
        return bool({"light", "original"} & set(self.active_views))

    @property
    def view_keys(self) -> set[str]:
        """The keys that determine the plain and heavy views. A labeller treats any other view as a plain one."""
        keys = {"views", "bound_keys", *self.bound_keys, *SharedViewConfig.model_fields}
        if "plain" in self.views or (self.produces_labels and self.has_full_views):
            keys |= PlainViewConfig.model_fields.keys()
        if "heavy" in self.views:
            keys |= HeavyViewConfig.model_fields.keys()
        if self.produces_labels:
            keys -= {"hid"}
        return keys if self.uses_relighting else keys - {"relight"}

    @property
    def labeller_keys(self) -> set[str]:
        """The keys that affect the result of a labeller stage, apart from its length."""
        return self._training_keys - DETECTOR_OPTIMIZER_KEYS | {"labellers", *FoundationConfig.model_fields}

    @property
    def detector_keys(self) -> set[str]:
        """The keys that affect the result of a detector stage, apart from its length."""
        keys = self._training_keys | {"max_det", "carry", "freeze", "step_changes"}
        if "light" in self.views:
            keys |= ConsistencyConfig.model_fields.keys()
        keys |= DetectorViewConfig.model_fields.keys()
        if set(self.views) != {"heavy"}:
            keys |= InformationConfig.model_fields.keys()
        if self.uses_pseudo_labels:
            keys |= {"labels", *PseudoLabelConfig.model_fields}
        if self.uses_teacher_labels:
            keys |= {"anchored"}
        return keys

    @property
    def _training_keys(self) -> set[str]:
        keys = {"name", "trains", "streams", *OptimizerConfig.model_fields, *self.view_keys} - {"epochs", "steps"}
        return keys if self.ema is None else keys - {"ema_span"}

    @property
    def bindable_keys(self) -> set[str]:
        """The keys of the plain view that would also bind another augmentation of this stage."""
        if "heavy" in self.views:
            return set(PlainViewConfig.model_fields)
        if "light" in self.views or self.uses_pasting or self.produces_labels:
            return {"scale", *COLOUR_KEYS}
        return set(COLOUR_KEYS) if self.uses_relighting else set()

    @property
    def colour_limits(self) -> tuple[float | None, ...]:
        """`get_bound_value` of `hsv_h`, `hsv_s` and `hsv_v`."""
        return tuple(map(self.get_bound_value, COLOUR_KEYS))

    def get_bound_value(self, key: str) -> float | None:
        """Return the value of `key` if it is in `bound_keys`, and otherwise None."""
        return getattr(self, key) if key in self.bound_keys else None

    def limit_zoom(self, zoom: float) -> float:
        """Return the factor `zoom`, clamped to the range of `scale` if that key is bound."""
        return min(max(zoom, 1 - self.scale), 1 + self.scale) if "scale" in self.bound_keys else zoom

    def dump_changed_values(self, keys: Set[str]) -> list[tuple[str, Any]]:
        """Return the sorted (key, value) pairs of those `keys` whose value is not the default, for hashing."""
        return sorted(self.model_dump(include=set(keys), exclude_defaults=True).items())

    def compute_crop_shape(self, batch_shape: tuple[int, int], stride: int) -> tuple[int, int] | None:
        """Return the height and width of the views in multiples of `stride`, or None if they equal `batch_shape`."""
        if self.crop == "auto" or self.crop == 1:
            return None
        height, width = (stride * max(2, round(self.crop * side / stride)) for side in batch_shape)
        return height, width

    def compute_stream_batch_sizes(self, batch: int) -> dict[str, int]:
        """Divide `batch` images among the streams by weight, at least one each. The unlabelled stream is last."""
        if batch < (min_batch := max(2, len(self.streams))):
            raise YolonsaError(
                f"Stage '{self.name}' gets too few images per device: {batch}, expected at least {min_batch}. "
                "Increase batch=."
            )
        order = sorted(self.streams, key=lambda stream: (stream == "unlabelled", stream))
        counts: dict[str, int] = dict.fromkeys(order, 1)
        for _ in range(batch - len(order)):
            counts[min(order, key=lambda stream: (counts[stream] + 0.5) / self.streams[stream])] += 1
        return counts


class SchemeFile(BaseConfig):
    """The top level of a scheme's YAML file."""

    description: str = Field("", description="one line, printed with the plan")
    pretrained: bool = Field(True, description="False starts from random weights")
    keep_start: bool = Field(False, description="deliver the initial model if the result is significantly worse")
    defaults: dict[str, Any] = Field({}, description="keys for every stage")
    stages: Annotated[list[dict[str, Any]], Field(min_length=1)] = Field(
        description="the stages, in order; `extends: SCHEME` copies the stage of the same name from a built-in scheme"
    )

    def expand_stages(self) -> list[dict[str, Any]]:
        """Return the keys of each stage. Its explicit keys override those of `extends`, which override `defaults`."""
        return [
            self.defaults | _load_base_stage(values) | {key: values[key] for key in values if key != "extends"}
            for values in self.stages
        ]


class Scheme(BaseConfig):
    """A scheme with the user's keys applied."""

    description: str
    pretrained: bool
    stages: list[Stage]
    keep_start: bool = False

    @property
    def streams(self) -> set[str]:
        """The streams that must be read to select and train the stages."""
        streams = {stream for stage in self.stages for stream in chain(stage.streams, stage.unless, *stage.when)}
        streams &= set(get_args(Stream))
        return {*streams, "unlabelled"} if any(stage.augments_with_target for stage in self.stages) else {*streams}

    def select_stages(self, available_streams: set[str], facts: Set[str] = frozenset()) -> list[Stage]:
        """Return the stages that run with `available_streams` and the `RunFact`s `facts`, without empty streams.

        Raises:
            YolonsaError: A stage without `when` lacks a stream, or the selected stages do not form a valid sequence.
        """
        stages, present = [], available_streams | facts
        for stage in self.stages:
            if present & set(stage.unless) or not all(present & set(group) for group in stage.when):
                continue
            for stream in () if stage.when else set(stage.streams) - available_streams:
                raise YolonsaError(f"Stage '{stage.name}' needs {MISSING_STREAM_MESSAGES[stream]}.")
            if stage.augments_with_target and not available_streams - {"source"}:
                key = "relight" if stage.uses_relighting else "paste"
                raise YolonsaError(f"{key}= in stage '{stage.name}' needs photos. Give target=, or {key}=0.")
            streams = {stream: weight for stream, weight in stage.streams.items() if stream in available_streams}
            stages.append(stage.model_copy(update={"streams": streams}))
        _validate_sequence(stages)
        return stages


def load_scheme(config: TrainConfig) -> Scheme:
    """Read `config.scheme`. `STAGE.KEY=` overrides `KEY=`, which overrides the file."""
    path = find_config_file("scheme", config.scheme)
    is_builtin = path in list_builtin_configs("scheme").values()
    content = read_yaml(path)
    try:
        file = SchemeFile.model_validate(content.get("plan", content))  # a run's config.yaml holds its scheme
        file_stages = [Stage.model_validate(values) for values in file.expand_stages()]
    except YolonsaError as error:
        raise YolonsaError(f"{path}: {error}") from None
    stage_names = {stage.name for stage in file_stages}
    for name in config.stages.keys() - stage_names:
        raise build_unknown_name_error("stage", name, stage_names)
    global_keys = {
        key: value for key, value in config.dump_explicit_values().items() if key in StageConfig.model_fields
    }
    frozen_stages = [stage for stage in file_stages if stage.uses_target] or file_stages[-1:]
    if set(config.freeze or ()) - set(PARTS):  # layer indices apply to all training, as in Ultralytics
        frozen_stages = [stage for stage in file_stages if not stage.produces_labels]
    stages = []
    for file_stage in file_stages:
        keys = file_stage.dump_explicit_values()
        if config.freeze is not None and file_stage in frozen_stages:
            keys["freeze"] = config.freeze
        user_keys = set() if is_builtin else set(keys)
        for overrides in (global_keys, config.stages.get(file_stage.name, {})):
            user_keys |= overrides.keys()
            if overrides.keys() & {"epochs", "steps"}:
                keys.pop("step_changes", None)
            keys |= {overriding: None for key, overriding in OVERRIDING_KEYS.items() if key in overrides} | overrides
        stages.append(Stage.model_validate(_derive_defaults(Stage.model_validate(keys), user_keys) | keys))
    return Scheme(
        description=file.description,
        pretrained=file.pretrained and config.pretrained,
        stages=stages,
        keep_start=file.keep_start,
    )


def _derive_defaults(stage: Stage, user_keys: set[str]) -> dict[str, Any]:
    """Return the defaults that depend on other keys. A stored plan does not get them, so it keeps its behaviour."""
    defaults: dict[str, Any] = {}
    if stage.uses_teacher_labels and stage.ema is None:
        defaults["ema_span"] = PSEUDO_LABELLING_EMA_SPAN
    if stage.optimizer == "SGD":
        defaults["sgd_loss"] = "sum"
    if bound_keys := sorted(user_keys & stage.bindable_keys):
        defaults["bound_keys"] = bound_keys
    return defaults


def _load_base_stage(values: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the built-in stage that a stage's `values` extend, or none."""
    if "extends" not in values:
        return {}
    paths, scheme_name, stage_name = list_builtin_configs("scheme"), str(values["extends"]), str(values.get("name"))
    if scheme_name not in paths:
        raise build_unknown_name_error("built-in scheme", scheme_name, paths)
    stages = {base["name"]: base for base in SchemeFile.model_validate(read_yaml(paths[scheme_name])).expand_stages()}
    if stage_name not in stages:
        raise build_unknown_name_error(f"stage of scheme {scheme_name}", stage_name, stages)
    return stages[stage_name]


def _validate_sequence(stages: list[Stage]) -> None:
    if not stages:
        raise YolonsaError("There is nothing to train on. Give data=, target=, or both.")
    for index, stage in enumerate(stages):
        if stage.name.lower() in (earlier.name.lower() for earlier in stages[:index]):
            raise YolonsaError(f"Two stages are named '{stage.name}'. Rename one.")
        if stage.uses_labeller_labels and not any(earlier.produces_labels for earlier in stages[:index]):
            raise YolonsaError(f"Stage '{stage.name}' needs a stage with 'trains: labeller' before it.")
    if stages[-1].produces_labels:
        raise YolonsaError("A scheme must end with a stage that trains the detector.")
