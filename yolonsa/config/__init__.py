"""The keys of every verb, with defaults and descriptions. Imports no heavy library, so invalid keys fail quickly."""

from yolonsa.config.base import BaseConfig
from yolonsa.config.common import DataConfig, DeviceConfig, OutputConfig, VerbosityConfig
from yolonsa.config.consistency import ConsistencyConfig
from yolonsa.config.field_types import (
    PARTS,
    PLUS_SEPARATED,
    BoolOrPath,
    FrozenModules,
    Metric,
    Parts,
    PositiveFloat,
    PositiveInt,
    Text,
    TileSize,
)
from yolonsa.config.foundation import FoundationConfig
from yolonsa.config.optimizer import OptimizerConfig
from yolonsa.config.pseudo_labels import InformationConfig, PseudoLabelConfig
from yolonsa.config.train import RunConfig, StageConfig, TrainConfig, parse_train_config
from yolonsa.config.verbs import (
    CheckConfig,
    DetectionConfig,
    ExportConfig,
    LabelConfig,
    PredictConfig,
    PredictorConfig,
    ValConfig,
    WeightsConfig,
)
from yolonsa.config.views import DetectorViewConfig, HeavyViewConfig, PlainViewConfig, SharedViewConfig

__all__ = [
    "PARTS",
    "PLUS_SEPARATED",
    "BaseConfig",
    "BoolOrPath",
    "CheckConfig",
    "ConsistencyConfig",
    "DataConfig",
    "DetectionConfig",
    "DetectorViewConfig",
    "DeviceConfig",
    "ExportConfig",
    "FoundationConfig",
    "FrozenModules",
    "HeavyViewConfig",
    "InformationConfig",
    "LabelConfig",
    "Metric",
    "OptimizerConfig",
    "OutputConfig",
    "Parts",
    "PlainViewConfig",
    "PositiveFloat",
    "PositiveInt",
    "PredictConfig",
    "PredictorConfig",
    "PseudoLabelConfig",
    "RunConfig",
    "SharedViewConfig",
    "StageConfig",
    "Text",
    "TileSize",
    "TrainConfig",
    "ValConfig",
    "VerbosityConfig",
    "WeightsConfig",
    "parse_train_config",
]
