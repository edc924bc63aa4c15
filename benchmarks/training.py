"""Training speed and memory compared with Ultralytics and with the network's bare passes. Prints Markdown.

python benchmarks/training.py                                # on generated images
python benchmarks/training.py data=cars.yaml samples=320 --only speed,process --models yolo-mnv3s

Models start from random weights. `process`, `waiting` and `memory` use the first model only, and `process` the first
kind of input. Bare passes are the forward and backward passes of the trainer's network on precomputed views.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yolonsa  # noqa: F401 - before torch, which reads the thread settings that it makes

# isort: split
import cv2
import numpy as np
import torch
from ultralytics_baseline import run_python, run_ultralytics

from yolonsa.config import parse_train_config
from yolonsa.datasets.demo.dataset import draw_dataset
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import StageTrainer, TrainerCallback
from yolonsa.schemes import load_scheme

Keys = dict[str, Any]
INPUTS = {"jpeg": ("640 x 380 JPEG", (640, 380), ".jpg"), "png": ("2048 x 1024 PNG", (2048, 1024), ".png")}
DISTINCT_IMAGE_COUNT = 32  # the other training images are links to these
SPEED_COLUMNS = (
    "model",
    "images",
    "yolonsa (images/s)",
    "tuned Ultralytics",
    "Ultralytics defaults",
    "yolonsa / tuned",
    "yolonsa / defaults",
)


def print_header(*titles: str) -> None:
    """Print the header of a Markdown table."""
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)


def print_row(*values: object) -> None:
    """Print a Markdown table row, with floats rounded to two decimals."""
    print(
        f"| {' | '.join(f'{value:.2f}' if isinstance(value, float) else str(value) for value in values)} |", flush=True
    )


@cache
def write_benchmark_dataset(temporary_directory: Path, kind: str, image_count: int) -> str:
    """Write enlarged demo scenes, with noise for a realistic decoding cost. Return the data file's path."""
    _, size, suffix = INPUTS[kind]
    directory, distinct_count = temporary_directory / f"{kind}{image_count}", min(image_count, DISTINCT_IMAGE_COUNT)
    data = draw_dataset(directory, distinct_count, min(image_count // 8 + 1, DISTINCT_IMAGE_COUNT), distinct_count, 0)
    noise = np.random.default_rng(0).normal(0, 1.5, (*size[::-1], 3)).round().astype(np.int16)
    for image_path in sorted(directory.rglob("*.jpg")):
        pixels = cv2.resize(cv2.imread(str(image_path)), size) + noise
        image_path.unlink()
        cv2.imwrite(str(image_path.with_suffix(suffix)), pixels.clip(0, 255).astype(np.uint8))
    for part, extension in (("images", suffix), ("labels", ".txt")):
        split = directory / "source" / part / "train"
        for index in range(distinct_count, image_count):
            os.link(split / f"train_{index % distinct_count:05d}{extension}", split / f"train_{index:05d}{extension}")
    return str(data)


@contextmanager
def open_last_stage_trainer(keys: Keys, steps: int) -> Iterator[StageTrainer]:
    """Yield the trainer of the scheme's last stage, with the image cache filled as after one epoch."""
    config = parse_train_config(keys)
    inputs = RunInputs.load(config, load_scheme(config))
    with closing(ImageCache(config.cache_gb)) as images:
        context, stage = (
            RunContext(inputs, select_device(config.device), DistributedContext(), images),
            inputs.stages[-1],
        )
        loader = context.build_loader(stage, seed=0)
        for _ in loader.iterate_batches(0, steps):
            pass
        yield StageTrainer(inputs.initial_model, stage, steps, loader, context.trainer_options)


def read_synchronised_clock(device: torch.device) -> float:
    """Return `time.perf_counter()` after the queued work on `device` has completed."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def measure_throughput(keys: Keys, steps: int) -> float:
    """Return images per second, loading included, over the last two thirds of `steps`, as for Ultralytics."""
    with open_last_stage_trainer(keys | {"scheme": "source"}, steps) as trainer:
        warmup_steps, timestamps = max(1, steps // 3), []

        class StepTimer(TrainerCallback):
            def on_step_end(self, trainer: StageTrainer) -> None:
                if trainer.step in (warmup_steps, steps):
                    timestamps.append(read_synchronised_clock(trainer.device))

        trainer.callbacks.append(StepTimer())
        trainer.train()
    return (steps - warmup_steps) * trainer.stage.batch / (timestamps[1] - timestamps[0])


def print_speed_row(keys: Keys, images: str, steps: int) -> None:
    """Print the throughput of yolonsa and Ultralytics as a row of `SPEED_COLUMNS`."""
    throughput = measure_throughput(keys, 3 * steps)
    baselines = [run_ultralytics(keys, tuned=tuned, steps=steps)["images_per_second"] for tuned in (True, False)]
    columns = [f"{value:.1f}" for value in (throughput, *baselines)]
    print_row(f"`{keys['model']}`", images, *columns, *(throughput / baseline for baseline in baselines))


def measure_step_overhead(keys: Keys, rounds: int) -> list[float]:
    """Return the median seconds of a full step, of the bare passes, and of those with the detection loss."""
    with open_last_stage_trainer(keys, 2) as trainer:
        criterion, model, batch = trainer.criterion, trainer.model, trainer.loader.get_batch(0)
        trainer.schedule.planned_steps = 1000
        views = list(criterion.prepare_inputs(batch.to(trainer.device)).views.values())
        images = torch.cat([view.images for view in views])
        boxes = type(batch.boxes).concatenate([view.boxes for view in views])
        teacher_images = batch.images[criterion.teacher_slice].to(trainer.device).permute(0, 3, 1, 2) / 255

        def run_bare_passes(with_loss: bool) -> None:
            with criterion.autocast():
                if len(teacher_images):
                    trainer.ema.model(teacher_images)
                outputs = model(images)
                heads = [tensor for name, tensor in outputs.tensors.items() if not name.startswith("features")]
                roots = list(model.losses(outputs, boxes).values()) if with_loss else heads
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
            model.zero_grad()

        def time_call(function: Callable[[], None]) -> float:
            start_time = read_synchronised_clock(trainer.device)
            function()
            return read_synchronised_clock(trainer.device) - start_time

        # Interleaved, so that a change in system load affects every variant.
        variants = (lambda: trainer.train_step(batch), lambda: run_bare_passes(False), lambda: run_bare_passes(True))
        seconds = [[time_call(variant) for variant in variants] for _ in range(1 + rounds)]
    return [statistics.median(variant) for variant in zip(*seconds[1:], strict=True)]


def measure_loader_overhead(keys: Keys, steps: int) -> tuple[float, float]:
    """Return the time blocked on the loader and the loader's compute time, as fractions of the step time."""
    with open_last_stage_trainer(keys | {"scheme": "source"}, steps) as trainer:
        wait_seconds, step_seconds, clock = [], [], time.perf_counter()
        for batch in trainer.loader.iterate_batches(0, steps):
            wait_seconds.append(time.perf_counter() - clock)
            trainer.train_step(batch)
            step_seconds.append(-clock + (clock := read_synchronised_clock(trainer.device)))
        for step in range(1, steps):
            trainer.loader.get_batch(step)
        return sum(wait_seconds[1:]) / sum(step_seconds[1:]), (time.perf_counter() - clock) / sum(step_seconds[1:])


class TrainingBenchmarks:
    """Each method `measure_PART` prints the table that `--only PART` selects."""

    def __init__(self, options: argparse.Namespace, temporary_directory: Path) -> None:
        self.options, self.temporary_directory = options, temporary_directory
        self.overrides = dict(argument.split("=", 1) for argument in options.keys)
        self.kinds = ["given"] if "data" in self.overrides else options.inputs

    def _build_keys(self, kind: str, model: str | None = None, image_count: int | None = None) -> Keys:
        data = self.overrides.get("data") or write_benchmark_dataset(
            self.temporary_directory, kind, image_count or self.options.images
        )
        keys = {"imgsz": 384, "pretrained": False} | self.overrides
        return keys | {"data": data, "model": model or self.options.models[0]}

    def _get_title(self, kind: str) -> str:
        return Path(self.overrides["data"]).name if "data" in self.overrides else INPUTS[kind][0]

    def _run_train_command(self, keys: Keys) -> tuple[float, float]:
        arguments = (f"{key}={value}" for key, value in (keys | {"project": self.temporary_directory / "runs"}).items())
        return run_python(["-m", "yolonsa", "train", *arguments])

    def measure_speed(self) -> None:
        """Compare training throughput with Ultralytics."""
        print_header(*SPEED_COLUMNS)
        for model in self.options.models:
            for kind in self.kinds:
                print_speed_row(
                    self._build_keys(kind, model, 32 * self.options.steps), self._get_title(kind), self.options.steps
                )

    def measure_process(self) -> None:
        """Compare the duration and peak memory of a complete two-epoch process."""
        keys = self._build_keys(self.kinds[0])
        train_keys = keys | {"scheme": "source", "epochs": 2, "project": str(self.temporary_directory / "runs")}
        baseline = run_ultralytics(keys, {"epochs": 2}, use_defaults=True)
        variants = {
            "Ultralytics defaults": (baseline["seconds"], baseline["peak_gib"]),
            "`yolonsa train`": self._run_train_command(train_keys),
            "`yolonsa.train()`": run_python(["-c", f"import yolonsa; yolonsa.train(**{train_keys})"]),
        }
        print_header(
            f"two epochs of `{keys['model']}`, {self._get_title(self.kinds[0])}", "seconds", "speed-up", "peak GiB"
        )
        for name, (seconds, peak_gib) in variants.items():
            print_row(name, f"{seconds:.1f}", baseline["seconds"] / seconds, peak_gib)

    def _measure_overhead(self, title: str, keys: Keys, *extra_columns: str) -> Iterator[tuple[Keys, list[object]]]:
        print_header(
            title, "step (ms)", "bare passes", "with the loss", "step / bare", "step / bare with loss", *extra_columns
        )
        for model in self.options.models:
            model_keys = self._build_keys(self.kinds[0], model) | keys
            step, *bare_seconds = measure_step_overhead(model_keys, self.options.steps)
            yield (
                model_keys,
                [f"`{model}`", *(f"{1e3 * s:.0f}" for s in (step, *bare_seconds)), *(step / s for s in bare_seconds)],
            )

    def measure_frozen(self) -> None:
        """Compare a step with a frozen backbone with its bare passes."""
        for _, values in self._measure_overhead("frozen backbone", {"scheme": "source", "freeze": "backbone"}):
            print_row(*values)

    def measure_nsa(self) -> None:
        """Compare a step of NSA's last stage with its bare passes."""
        for keys, values in self._measure_overhead(
            "NSA's last stage", {"scheme": "nsa", "lid": 1, "insd": 0.2}, "peak GiB of a run"
        ):
            print_row(*values, self._run_train_command(keys | {"steps": 2})[1])

    def measure_waiting(self) -> None:
        """Measure the data loader's fraction of the step time."""
        print_header("after the first epoch", "waiting for data (% of a step)", "loading, on other threads (%)")
        keys = self._build_keys("png", image_count=32 * self.options.steps)
        print_row(
            self._get_title("png"),
            *(100 * fraction for fraction in measure_loader_overhead(keys, 2 * self.options.steps)),
        )

    def measure_memory(self) -> None:
        """Measure peak memory at two dataset sizes."""
        print_header("images in one epoch, at `imgsz=128`", "seconds", "peak GiB")
        for image_count in (self.options.images, 12 * self.options.images):
            keys = self._build_keys("jpeg", image_count=image_count) | {
                "scheme": "source",
                "epochs": 1,
                "imgsz": 128,
                "samples": image_count,
            }
            print_row(f"{image_count:,}", *self._run_train_command(keys))

    def measure_startup(self) -> None:
        """Time commands that exit without training."""
        print_header("command", "seconds")
        for arguments, exit_code in (("--help", 0), ("train --help", 0), ("train data=demo.yaml epoch=3", 1)):
            seconds = [
                run_python(["-m", "yolonsa", *arguments.split()], expected_exit_code=exit_code)[0] for _ in range(5)
            ]
            print_row(f"`yolonsa {arguments}`", statistics.median(seconds))


def main() -> None:
    """Parse the command line and run the benchmark."""
    parts = [name.removeprefix("measure_") for name in vars(TrainingBenchmarks) if name.startswith("measure_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "keys", nargs="*", help="yolonsa keys for both trainers: data, samples, imgsz, batch, device, amp"
    )
    parser.add_argument("--only", type=lambda text: text.split(","), default=parts, help=",".join(parts))
    parser.add_argument("--models", nargs="+", default=["yolo-mnv3s", "yolo11n"])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--images", type=int, default=320, help="number of generated training images")
    parser.add_argument("--steps", type=int, default=6, help="steps of each timing")
    options = parser.parse_args()
    for part in set(options.only) - set(parts):
        parser.error(f"{part} is not one of {','.join(parts)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads of {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmarks = TrainingBenchmarks(options, Path(temporary_directory))
        for part in options.only:
            getattr(benchmarks, f"measure_{part}")()


if __name__ == "__main__":
    main()
