"""The keys of `val`, `predict`, `label`, `export` and `check`. A verb's class docstring is its `--help` summary."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from yolonsa.config.common import DataConfig, DeviceConfig, OutputConfig, VerbosityConfig
from yolonsa.config.field_types import (
    DEFAULT_CONF,
    ClassList,
    Fraction,
    ImageShape,
    ImageSize,
    Metric,
    PositiveInt,
    Precision,
    Text,
    Thresholds,
    TileSize,
)


class WeightsConfig(DeviceConfig):
    """Keys that load a trained model."""

    model: Text = Field(description="trained weights, such as runs/train/weights/best.pt")
    imgsz: ImageSize | None = Field(None, description="long side of the images; by default the training size")
    tile: TileSize = Field(
        "auto", description="side of the tiles of large images, in pixels, or False; auto: as trained"
    )


class DetectionConfig(WeightsConfig):
    """Keys of batched inference and non-maximum suppression."""

    batch: PositiveInt = Field(16, description="images per forward pass")
    iou: Fraction = Field(0.6, description="IoU threshold of non-maximum suppression")
    max_det: PositiveInt | None = Field(
        None, description="maximum detections per image; by default it follows the data"
    )


class ValConfig(DetectionConfig, DataConfig):
    """Evaluate weights, or an exported file, on the val images of both domains."""

    verb: ClassVar[str] = "val"

    metric: Metric = Field("coco", description="coco (101-point AP) or voc (all-point AP)")
    split: Literal["train", "val", "test"] | None = Field(
        None, description="the split to score; by default val, or all of a target directory that has no val"
    )
    conf: Thresholds | None = Field(None, description="score only the detections over this threshold, as in predict")
    classes: ClassList | None = Field(None, description="score only these classes, by name or index, as in 0,2")
    single_cls: bool = Field(False, description="score all classes as one")


class PredictorConfig(OutputConfig, DetectionConfig):
    """The keys of `predict` other than `source`."""

    verb: ClassVar[str] = "predict"

    conf: Thresholds = Field(
        DEFAULT_CONF, description="confidence threshold: a number, by class as in car:0.4,bus:0.3, or auto"
    )
    classes: ClassList | None = Field(None, description="detect only these classes, by name or index, as in 0,2")
    vid_stride: PositiveInt = Field(1, description="process every Nth frame of a video")
    save: bool | None = Field(None, description="write the images or video with boxes drawn; by default for files")
    save_txt: bool = Field(False, description="write YOLO label files")


class PredictConfig(PredictorConfig):
    """Detect objects in images and videos."""

    source: Any = Field(description="an image, a video, a directory, a glob, a list, or a text file of paths")


class LabelConfig(OutputConfig, DetectionConfig):
    """Write pseudo-labels to a new directory, for correction in an annotation tool."""

    verb: ClassVar[str] = "label"

    source: Text = Field(description="a directory of images")
    format: Literal["yolo", "coco"] = Field("yolo", description="yolo or coco")
    conf: Fraction | None = Field(None, description="minimum confidence score; by default adaptive per class")
    pick: PositiveInt | None = Field(None, description="also list this many of the most informative images to annotate")
    labeller: Text | None = Field(None, description="a second detector, which labels the classes that it knows")
    data: Text | None = Field(None, description="a data file whose source trains a foundation labeller to join in")
    foundation: Text | None = Field(None, description="with data=: a timm ViT, by hub name or directory")
    foundation_views: PositiveInt | None = Field(None, description="with data=: the number of training views")


class ExportConfig(WeightsConfig, DataConfig):
    """Export weights for deployment, and verify the export against PyTorch."""

    verb: ClassVar[str] = "export"

    format: Text = Field("onnx", description="onnx, openvino, darknet, or another Ultralytics format")
    imgsz: ImageShape | None = Field(  # type: ignore[assignment]
        None, description="long side of the images, or height,width of the input; by default the training size"
    )
    batch: PositiveInt = Field(1, description="images in the input")
    dynamic: bool = Field(False, description="accept any batch and image size")
    quantize: Precision | None = Field(None, description="16 for FP16, or 8 for INT8 calibrated on the target's images")
    int8: bool = Field(False, description="the same as quantize=8")
    opset: PositiveInt | None = Field(None, description="ONNX opset version; by default 17")
    nms: bool | None = Field(None, description="True embeds NMS; False uses the NMS-free head, if the model has one")
    conf: Thresholds = Field(DEFAULT_CONF, description="confidence threshold of nms=True, as in predict")
    iou: Fraction = Field(0.6, description="IoU threshold of nms=True")
    max_det: PositiveInt = Field(1000, description="output rows for each image, with nms=")

    @model_validator(mode="wrap")
    @classmethod
    def _convert_half(cls, values: Any, validate: Any) -> Any:
        """Replace Ultralytics' deprecated `half=True` by `quantize=16`. As there, `quantize` and `int8` override it."""
        if not isinstance(values, dict) or str(values.get("half")).lower() != "true":
            return validate(values)
        precision = {} if str(values.get("int8")).lower() == "true" else {"quantize": 16}
        return validate(precision | {key: value for key, value in values.items() if key != "half"})


class CheckConfig(VerbosityConfig, DataConfig):
    """Describe the data and the gap between its domains, before any training."""

    verb: ClassVar[str] = "check"

    imgsz: ImageSize = Field(640, description="long side of the images at which box sizes are measured")
    project: Text = Field("runs", description="parent directory of the report")
    name: Text | None = Field(None, description="subdirectory of project; by default check, numbered if it exists")
