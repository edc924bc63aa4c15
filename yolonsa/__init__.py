"""Turn a detector trained on rendered images into one that works on real photos."""

import os
from typing import TYPE_CHECKING

# Dependencies read these variables at import time. They disable telemetry, update checks and automatic installs.
os.environ.setdefault("YOLO_OFFLINE", "1")
os.environ.setdefault("YOLO_AUTOINSTALL", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
# OpenMP threads spin-wait for milliseconds after each operation by default, which slows a step tenfold on shared cores.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")

from yolonsa.api import Predictor, check, compare, export, label, predict, sweep, train, val
from yolonsa.engine.pipeline.events import Callback
from yolonsa.errors import YolonsaError

__version__ = "0.6.0"

if TYPE_CHECKING:
    from yolonsa.integrations.ultralytics_trainer import AdaptationTrainer as AdaptationTrainer
else:

    def __getattr__(name: str) -> type:
        """Import `AdaptationTrainer` on first use, because it imports torch and Ultralytics."""
        if name != "AdaptationTrainer":
            raise AttributeError(f"module 'yolonsa' has no attribute '{name}'")
        from yolonsa.integrations.ultralytics_trainer import AdaptationTrainer

        return AdaptationTrainer


__all__ = [
    "Callback",
    "Predictor",
    "YolonsaError",
    "__version__",
    "check",
    "compare",
    "export",
    "label",
    "predict",
    "sweep",
    "train",
    "val",
]
