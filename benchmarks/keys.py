"""Time training with the default augmentations and with the augmentation keys, through the CLI and the Python API.

python benchmarks/keys.py
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

import yolonsa
from yolonsa.files import find_config_file, read_yaml

STEP_COUNTS = (3, 30)
IMAGE_COUNTS = {"source_train": 32, "source_val": 4, "target_train": 8, "target_val": 4, "seed": 0}
RUN_KEYS = {
    "model": "yolo11n.yaml",
    "imgsz": 128,
    "batch": 8,
    "scheme": "source-hid",
    "relight": 0.75,
    "verbose": False,
}
AUGMENTATION_KEYS = {"degrees": 180, "flipud": 0.5, "translate": 0.1, "fliplr": 0, "hsv_h": 0, "scale": 0.2}


def run_command(*arguments: str) -> None:
    """Run `yolonsa` with `arguments` in a child process."""
    subprocess.run([sys.executable, "-m", "yolonsa", *arguments], check=True, stdout=subprocess.DEVNULL)


def train_by_command(**keys: Any) -> None:
    """Run `yolonsa train` with `keys` in a child process."""
    run_command("train", *(f"{key}={value}" for key, value in keys.items()))


def measure_cpu_seconds(function: Callable[..., object], *arguments: Any, **keys: Any) -> float:
    """Return the CPU time of a call, in this process and its children."""
    start_seconds = time.process_time() + sum(os.times()[2:4])
    function(*arguments, **keys)
    return time.process_time() + sum(os.times()[2:4]) - start_seconds


if __name__ == "__main__":
    print(f"--help: {min(measure_cpu_seconds(run_command, '--help') for _ in range(3)):.2f} CPU s")
    with tempfile.TemporaryDirectory() as project:
        data_path = Path(project) / "data.yaml"
        data_path.write_text(yaml.safe_dump(read_yaml(find_config_file("data", "demo")) | {"draw": IMAGE_COUNTS}))
        run_keys = RUN_KEYS | {"data": data_path, "project": project}
        yolonsa.train(**run_keys, steps=1)  # pays for the imports and the dataset's caches
        for interface, train in (("Python", yolonsa.train), ("CLI", train_by_command)):
            for title, keys in (("default keys", {}), ("augmentation keys", AUGMENTATION_KEYS)):
                seconds = [measure_cpu_seconds(train, **run_keys, **keys, steps=steps) for steps in STEP_COUNTS]
                print(f"{interface}, {title}, steps={STEP_COUNTS}: {seconds[0]:.1f} and {seconds[1]:.1f} CPU s")
