"""Train every detector and scheme briefly on a GPU, and compare training speed with Ultralytics. Prints Markdown.

python benchmarks/gpu.py                          # all parts
python benchmarks/gpu.py --only speed,compile
python benchmarks/gpu.py --device cpu --quick     # a dry run

It generates its data and starts from random weights, so it downloads nothing. A failed case does not stop the others.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from operator import call
from pathlib import Path

import yolonsa  # noqa: F401 - before torch, which reads the thread settings that it makes

# isort: split
import pandas as pd
import timm
import torch
from safetensors.torch import save_file
from training import (
    INPUTS,
    SPEED_COLUMNS,
    Keys,
    measure_throughput,
    print_header,
    print_row,
    print_speed_row,
    write_benchmark_dataset,
)

from yolonsa.config import parse_train_config
from yolonsa.datasets.demo.dataset import draw_dataset
from yolonsa.datasets.demo.workers import CLASS_NAMES
from yolonsa.detectors import zoo
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.engine import train
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.files import list_builtin_configs

YOLO_MODELS = ["yolov8n", "yolo11n", "yolo26n", "yolo-mnv3s"]
VIT_ARCHITECTURE = "vit_tiny_patch16_224"
CONCURRENT_PARTS = ("detectors", "schemes")  # not timed, so their cases can run concurrently
Case = tuple[str, Callable[[], bool]]


def write_vit(directory: Path) -> str:
    """Write a randomly initialised ViT in timm's format for `foundation=`, and return its directory."""
    directory.mkdir()
    save_file(timm.create_model(VIT_ARCHITECTURE, num_classes=0).state_dict(), directory / "model.safetensors")
    config = {"architecture": VIT_ARCHITECTURE, "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


def train_and_verify(name: str, keys: Keys) -> None:
    """Train and print a table row. Raise `ArithmeticError` if a loss or a saved weight is not finite."""
    result = train.train(parse_train_config(keys))
    log = pd.read_csv(result.folder / "results.csv")
    losses = log.filter(like="loss/").sum(axis=1, min_count=1)
    state = load_detector(result.weights)[0].state_dict()
    if any("NaN" in note for note in result.notes) or not all(map(math.isfinite, losses)):
        raise ArithmeticError(f"a loss was not finite: {result.notes}")
    if not all(tensor.isfinite().all() for tensor in state.values()):
        raise ArithmeticError("the weights are not finite")
    stages = ", ".join(f"{stage.name} {stage.steps}" for stage in result.stages)
    print_row(f"`{name}`", stages, float(losses.iloc[-1]))


def run_in_subprocess(name: str, keys: Keys) -> bool:
    """Run `train_and_verify` in a new process, since a CUDA error invalidates the process's context."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        future = executor.submit(run_case, name, partial(train_and_verify, name, keys))
        return run_case(name, future.result) and future.result()


def run_case(name: str, case: Callable[[], object]) -> bool:
    """Call `case` and return whether it succeeded. A failure's traceback is printed."""
    try:
        case()
    except Exception:
        print(f"FAILED {name}\n{traceback.format_exc()[-2500:]}", flush=True)
        return False
    return True


class GpuBenchmarks:
    """Each method `iterate_PART_cases` prints a table header and yields the cases that print its rows."""

    def __init__(self, options: argparse.Namespace, temporary_directory: Path) -> None:
        self.options, self.temporary_directory, quick = options, temporary_directory, options.quick
        common_keys = {"device": options.device, "pretrained": False}
        self.small_keys = common_keys | {"imgsz": 64 if quick else 256, "batch": 4, "steps": 1 if quick else 3}
        self.small_keys |= {
            "data": str(draw_dataset(temporary_directory / "small", 16, 4, 16, 4)),
            "project": str(temporary_directory / "runs"),
        }
        self.steps = options.steps or (3 if quick else 75)
        self.timed_keys = common_keys | {"imgsz": 64 if quick else 640, "batch": options.batch or (4 if quick else 16)}

    def _build_timed_keys(self, model: str) -> Keys:
        # One epoch holds all Ultralytics steps, which excludes its saving and validation.
        return self.timed_keys | {
            "model": model,
            "data": write_benchmark_dataset(self.temporary_directory, "jpeg", self.steps * self.timed_keys["batch"]),
        }

    def iterate_detectors_cases(self) -> Iterator[Case]:
        """Train each detector for a supervised stage, then a stage with the teacher and every NSA loss."""
        scheme = self.temporary_directory / "adapting.yaml"
        stages = [
            {"name": "plain", "streams": {"source": 1}},
            {"name": "nsa", "streams": {"source": 1, "unlabelled": 1}, "views": ["light", "heavy"]},
        ]
        scheme.write_text(json.dumps({"defaults": {"epochs": 1}, "stages": stages}))
        print_header("detector", "stages and steps", "last loss")
        for model in self.options.models or [*YOLO_MODELS, *zoo.NAMES]:
            yield model, partial(run_in_subprocess, model, self.small_keys | {"model": model, "scheme": str(scheme)})

    def iterate_schemes_cases(self) -> Iterator[Case]:
        """Train each built-in scheme."""
        # shot starts from trained weights.
        weights = self.temporary_directory / "trained.pt"
        build_detector("yolo-mnv3s", CLASS_NAMES, pretrained=False).save(weights, self.small_keys["imgsz"])
        labeller_keys = {"foundation": write_vit(self.temporary_directory / "vit"), "foundation_views": 16}
        scheme_keys = {"shot": {"model": str(weights), "pretrained": True}, "auto": labeller_keys | {"shots": 4}}
        print_header("scheme", "stages and steps", "last loss")
        for scheme in self.options.schemes or list_builtin_configs("scheme"):
            keys = self.small_keys | {"model": "yolo-mnv3s", "scheme": scheme} | scheme_keys.get(scheme, {})
            yield scheme, partial(run_in_subprocess, scheme, keys)

    def iterate_speed_cases(self) -> Iterator[Case]:
        """Compare each model's throughput with Ultralytics."""
        print_header(*SPEED_COLUMNS)
        for model in self.options.models or ["yolo11n", "yolo-mnv3s"]:
            yield (
                model,
                partial(
                    run_case,
                    model,
                    partial(print_speed_row, self._build_timed_keys(model), INPUTS["jpeg"][0], self.steps),
                ),
            )

    def iterate_graph_cases(self) -> Iterator[Case]:
        """Measure throughput with `step_graph=True`, to compare with the part `speed`."""

        def measure_graphed(model: str) -> None:
            print_row(
                f"`{model}`", measure_throughput(self._build_timed_keys(model) | {"step_graph": True}, 3 * self.steps)
            )

        print_header("with `step_graph=True`", "images/s")
        for model in (self.options.models or ["yolo11n"]) if self.options.device != "cpu" else ():
            yield model, partial(run_case, model, partial(measure_graphed, model))

    def iterate_compile_cases(self) -> Iterator[Case]:
        """Measure throughput with `compile=True`."""

        def measure_compiled(model: str) -> None:
            start_time = time.perf_counter()
            throughput = measure_throughput(self._build_timed_keys(model) | {"compile": True}, 3 * self.steps)
            print_row(f"`{model}`", f"{throughput:.1f}", f"{time.perf_counter() - start_time:.0f}")

        print_header("with `compile=True`", "images/s", "seconds, compiling included")
        model = (self.options.models or ["yolo-mnv3s"])[0]
        yield model, partial(run_case, model, partial(measure_compiled, model))


def main() -> int:
    """Run the selected parts, and return 1 if any case failed."""
    part_names = [name.split("_")[1] for name in vars(GpuBenchmarks) if name.startswith("iterate_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=lambda text: text.split(","), default=part_names, help=",".join(part_names))
    parser.add_argument("--device", default="0")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, whose timings are not representative")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--schemes", nargs="+")
    parser.add_argument("--batch", type=int, help="batch size of the timed parts")
    parser.add_argument("--steps", type=int, help="timed Ultralytics steps; yolonsa runs three times as many")
    options = parser.parse_args()
    for name in set(options.only) - set(part_names):
        parser.error(f"{name} is not one of {','.join(part_names)}")
    device, failed = select_device(options.device), []
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware}, {os.cpu_count()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["YOLONSA_CACHE"] = temporary_directory
        benchmarks = GpuBenchmarks(options, Path(temporary_directory))
        for part in options.only:
            cases = dict(getattr(benchmarks, f"iterate_{part}_cases")())
            if part in CONCURRENT_PARTS:
                with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) * 2 // 3)) as pool:
                    outcomes = list(pool.map(call, cases.values()))
            else:
                outcomes = list(map(call, cases.values()))
            failed += [f"{part}/{name}" for name, passed in zip(cases, outcomes, strict=True) if not passed]
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nAll passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
