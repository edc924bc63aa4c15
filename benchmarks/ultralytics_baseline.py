"""Train Ultralytics on the images, labels and initial weights that yolonsa would use, with the same scorer.

python benchmarks/ultralytics_baseline.py data=cars.yaml model=yolo-mnv3s imgsz=384 --keep source.pt --set time=0.1
python benchmarks/ultralytics_baseline.py data=cars.yaml model=source.pt imgsz=384 shots=50 --stream labelled

It gets `nbs=batch`, mosaic to the end, no validation between epochs and no plots, which all help a short run, unless
--as-is. --tuned adds every core, `rect=True`, `cache=ram` and `deterministic=False`.
The output is one line of JSON.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

from yolonsa.config import parse_train_config
from yolonsa.datasets.records import Record
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.inference.predictor import evaluate_detector
from yolonsa.engine.pipeline.run_context import RunInputs
from yolonsa.schemes import load_scheme

THREAD_VARIABLES = ("OMP_NUM_THREADS", "GOMP_SPINCOUNT")
# Ultralytics is imported before torch, as a user's script does, so that it sets the thread count.
ULTRALYTICS_SCRIPT = """
import json, sys, time
from ultralytics import YOLO
import torch, ultralytics.engine.trainer

ultralytics.engine.trainer.check_amp = lambda model: next(model.parameters()).is_cuda  # the check downloads a model
weights, keys, threads, max_steps, log = json.loads(sys.argv[1])
model, steps, clock = YOLO(weights), [], 0.0

def set_threads(trainer):
    if threads:
        torch.set_num_threads(threads)

def reset_clock(trainer):
    global clock
    clock = time.perf_counter()

def record_step(trainer):
    global clock, threads
    threads = torch.get_num_threads()
    steps.append(-clock + (clock := time.perf_counter()))
    if len(steps) == max_steps:
        sys.exit()

model.add_callback("on_train_start", set_threads)
model.add_callback("on_train_epoch_start", reset_clock)
model.add_callback("on_train_batch_end", record_step)
try:
    model.train(**keys)
finally:
    with open(log, "w") as file:
        json.dump([steps, threads], file)
"""
# A process inherits its parent's peak memory, so it is launched from a small intermediate process.
MEMORY_PROBE_SCRIPT = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(code)
"""


def run_python(
    arguments: list[str], variables: dict[str, str] | None = None, expected_exit_code: int = 0
) -> tuple[float, float]:
    """Run Python with `arguments` and without `THREAD_VARIABLES`. Return its seconds and peak memory in GiB."""
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES} | (
        variables or {}
    )
    command = [sys.executable, "-S", "-c", MEMORY_PROBE_SCRIPT, sys.executable, *arguments]
    start_time = time.perf_counter()
    completed = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    seconds = time.perf_counter() - start_time
    if completed.returncode != expected_exit_code:
        raise RuntimeError(completed.stderr[-3000:])
    return seconds, int(completed.stdout) / 2**30


def write_dataset_copy(splits: dict[str, list[Record]], names: list[str], directory: Path) -> Path:
    """Copy `splits` to `directory`, since Ultralytics writes into its dataset. Return the data file's path."""
    for split, records in splits.items():
        (directory / split).mkdir(parents=True)
        for image_index, record in enumerate(records):
            shutil.copyfile(record.image, directory / split / f"{image_index}{Path(record.image).suffix}")
            rows = (
                f"{index} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}\n"
                for index, (left, top, right, bottom) in zip(record.classes, record.boxes, strict=True)
                if index >= 0
            )
            (directory / split / f"{image_index}.txt").write_text("".join(rows))
    (directory / "data.yaml").write_text(
        yaml.dump({"path": str(directory), "train": "train", "val": "val", "names": names})
    )
    return directory / "data.yaml"


def run_ultralytics(
    keys: dict[str, Any],
    settings: dict[str, Any] | None = None,
    stream: str = "source",
    tuned: bool = False,
    use_defaults: bool = False,
    output_weights: Path | None = None,
    steps: int | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Train with Ultralytics in a new process.

    Args:
        keys: yolonsa keys that select the data, the model and the device.
        settings: Additional Ultralytics keys.
        stream: The training images, "source" or "labelled".
        tuned: Use every core, `rect=True`, `cache=ram` and `deterministic=False`.
        use_defaults: Keep Ultralytics' defaults for `nbs`, `close_mosaic`, `val` and `plots`.
        output_weights: Path to copy the trained weights to.
        steps: Stop after this many steps and skip scoring.
        threads: The number of CPU threads. By default Ultralytics selects it, or `tuned` does.

    Returns:
        The duration, peak memory, thread count, epochs, throughput and target AP50.
    """
    config = parse_train_config(keys | {"scheme": "source" if stream == "source" else "oracle"})
    inputs, device = RunInputs.load(config, load_scheme(config)), select_device(config.device)
    train, val = inputs.splits.streams[stream], inputs.splits.val
    frozen_layers = [layer.i for part in config.freeze or [] for layer in inputs.initial_model.parts()[part]]
    if not config.model.endswith(".pt"):
        inputs.initial_model.head.bias_init()  # Ultralytics' initialisation of a new head
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        data = write_dataset_copy(
            {"train": train, "val": val["source"] or train[:16]}, inputs.initial_model.names, directory / "data"
        )
        inputs.initial_model.save(directory / "start.pt", config.imgsz)
        (directory / "Ultralytics").mkdir()
        # Prevents a font download.
        (directory / "Ultralytics" / "Arial.ttf").write_bytes(_get_font_path().read_bytes())
        ultralytics_keys = config.model_dump(include={"imgsz", "batch", "seed", "amp"}) | {
            "data": str(data),
            "project": temporary_directory,
        }
        ultralytics_keys |= {"device": str(device), "freeze": frozen_layers or None}
        ultralytics_keys |= (
            {} if use_defaults else {"nbs": config.batch, "close_mosaic": 0, "val": False, "plots": False}
        )
        ultralytics_keys |= {"rect": True, "cache": "ram", "deterministic": False} if tuned else {}
        threads = threads or (os.cpu_count() if tuned and device.type == "cpu" else None)
        request = [
            str(directory / "start.pt"),
            ultralytics_keys | (settings or {}),
            threads,
            steps,
            str(directory / "steps.json"),
        ]
        # Without yolonsa's GOMP_SPINCOUNT, load on any core would slow tuned Ultralytics disproportionately.
        variables = {"YOLO_CONFIG_DIR": temporary_directory} | (
            {"GOMP_SPINCOUNT": os.environ["GOMP_SPINCOUNT"]} if tuned else {}
        )
        seconds, peak_gib = run_python(["-c", ULTRALYTICS_SCRIPT, json.dumps(request)], variables)
        durations, threads = json.loads((directory / "steps.json").read_text())
        weights, ap50 = directory / "train" / "weights" / "last.pt", None
        if output_weights:
            output_weights.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(weights, output_weights)
        if val["target"] and not steps:
            ap50 = evaluate_detector(load_detector(weights)[0].to(device), val["target"], config.imgsz).score.ap50
    steps_per_epoch = -(-len(train) // config.batch)
    batch_sizes = [
        min(config.batch, len(train) - step % steps_per_epoch * config.batch) for step in range(len(durations))
    ]
    warmup_steps = len(durations) // 3
    return {
        "seconds": seconds,
        "peak_gib": peak_gib,
        "threads": threads,
        "epochs": len(durations) / steps_per_epoch,
        "images_per_second": sum(batch_sizes[warmup_steps:]) / sum(durations[warmup_steps:]),
        "ap50": ap50,
    }


def _get_font_path() -> Path:
    from matplotlib import get_data_path

    return Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", nargs="+", help="yolonsa keys: data, model, imgsz, batch, seed, shots, freeze, device")
    parser.add_argument("--stream", choices=["source", "labelled"], default="source")
    parser.add_argument("--tuned", action="store_true")
    parser.add_argument("--as-is", action="store_true")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--keep", type=Path, help="output path of the trained weights")
    parser.add_argument("--set", nargs="*", default=[], help="Ultralytics keys")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists")
    settings = {key: yaml.safe_load(value) for key, value in (argument.split("=", 1) for argument in options.set)}
    keys = dict(argument.split("=", 1) for argument in options.keys)
    for key in keys.keys() & {"epochs", "time"}:
        parser.error(f"{key}= goes after --set")
    flags = (options.stream, options.tuned, options.as_is, options.keep)
    print(json.dumps(run_ultralytics(keys, settings, *flags, threads=options.threads)))


if __name__ == "__main__":
    main()
