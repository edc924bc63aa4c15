"""The keys of `train`: those of the whole run and those of a stage."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from yolonsa.config.common import DataConfig, DeviceConfig, OutputConfig
from yolonsa.config.consistency import ConsistencyConfig
from yolonsa.config.field_types import (
    BoolOrPath,
    ClassList,
    FrozenModules,
    ImageSize,
    Metric,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Text,
    TileSize,
)
from yolonsa.config.foundation import FoundationConfig
from yolonsa.config.optimizer import OptimizerConfig
from yolonsa.config.pseudo_labels import InformationConfig, PseudoLabelConfig
from yolonsa.config.views import DetectorViewConfig, HeavyViewConfig, PlainViewConfig, SharedViewConfig


# Pydantic orders the fields from the last base class to the first.
class StageConfig(
    FoundationConfig,
    PseudoLabelConfig,
    InformationConfig,
    ConsistencyConfig,
    HeavyViewConfig,
    PlainViewConfig,
    DetectorViewConfig,
    SharedViewConfig,
    OptimizerConfig,
):
    """The training settings of a stage. A scheme sets them, `KEY=` sets every stage, and `STAGE.KEY=` sets one."""

    verb: ClassVar[str] = "train"


class RunConfig(OutputConfig, DeviceConfig, DataConfig):
    """Keys that apply to the whole run."""

    scheme: Text = Field("auto", description="name of a built-in scheme, or path of a scheme file")
    model: Text = Field("yolo11n.pt", description="initial weights, a model name, or a .yaml for random initialisation")
    pretrained: bool = Field(True, description="False starts from random weights")
    imgsz: ImageSize = Field(
        640, description="long side of the images, in pixels; unless set, that of a model= that has the classes"
    )
    tile: TileSize = Field(
        "auto", description="side of the tiles of large photos, in pixels, or False; auto: from the object sizes"
    )
    time: PositiveFloat | None = Field(None, description="time budget of the whole run, in hours; overrides epochs")
    samples: PositiveInt | None = Field(None, description="number of source images to train on; by default all")
    sampling: Literal["random", "stratified", "matched"] = Field("stratified", description="how samples are selected")
    shots: NonNegativeInt | None = Field(None, description="number of target images whose labels may be read")
    classes: ClassList | None = Field(
        None, description="train only these classes, by name or index, as in 0,2; the model numbers them from 0"
    )
    single_cls: bool = Field(False, description="train all classes as one, named item")
    freeze: FrozenModules | None = Field(
        None, description="parts frozen on the target, joined by +, or none; or layers frozen throughout: N or [0,2]"
    )
    seed: NonNegativeInt = Field(0, description="seed of sampling, augmentation and weight initialisation")
    amp: bool = Field(True, description="use mixed precision if the device supports it")
    compile: bool = Field(False, description="compile the network with torch.compile")
    step_graph: bool = Field(False, description="capture the whole step as a CUDA graph, for a YOLO on one GPU")
    metric: Metric = Field("coco", description="coco (101-point AP) or voc (all-point AP)")
    resume: BoolOrPath = Field(False, description="a run directory, or True for PROJECT/NAME")
    save_seconds: NonNegativeFloat = Field(60.0, description="interval between checkpoints for resume, in seconds")
    cache_gb: NonNegativeFloat = Field(16.0, description="size limit of the decoded-image cache on disk, in GiB")
    workers: Annotated[int, Field(ge=0, le=256)] | None = Field(
        None, description="image-loading threads per device; by default one per core, at most 8"
    )
    tensorboard: bool = Field(False, description="also log to TensorBoard, in the run directory")
    mlflow: bool = Field(False, description="also log to MLflow")
    wandb: bool = Field(False, description="also log to Weights & Biases")
    stages: dict[str, dict[str, Any]] = Field({}, description="per-stage keys; on the command line, STAGE.KEY=")


class TrainConfig(StageConfig, RunConfig):  # type: ignore[misc]  # pydantic.mypy duplicates model_construct.
    """Train a detector through the stages of a scheme."""

    @model_validator(mode="wrap")
    @classmethod
    def _nest_stage_keys(cls, values: Any, validate: Any) -> Self:
        """Move each dotted key, such as `real.epochs`, to `stages["real"]["epochs"]`."""
        if isinstance(values, dict) and (dotted_keys := [key for key in values if "." in str(key)]):
            stages = RunConfig(stages=values.get("stages") or {}).stages  # a validated copy
            for dotted_key in dotted_keys:
                stage, _, key = str(dotted_key).partition(".")
                stages.setdefault(stage, {})[key] = values[dotted_key]
            values = {key: value for key, value in values.items() if key not in dotted_keys} | {"stages": stages}
        return validate(values)


def parse_train_config(keys: dict[str, Any]) -> TrainConfig:
    """Validate `keys`, whose values may be command-line strings, and raise `YolonsaError` if one is invalid."""
    return TrainConfig.model_validate(keys)
