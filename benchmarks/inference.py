"""Seconds for val, predict and export, compared with Ultralytics on the same weights and the same drawn images.

    python benchmarks/inference.py runs/train/weights/best.pt --small 200 --large 40

"command" is a whole process. "Python" is a call in a process that has already made it once, loading the weights
included. "tuned" is Ultralytics on every core with batch=16. AP50 is meaningful for weights trained on demo.yaml.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import yaml
from matplotlib import get_data_path

import yolonsa
from yolonsa.datasets.demo.dataset import draw_scene

SIZES = {"small": (640, 380, "jpg"), "large": (2048, 1024, "png")}
Keys = dict[str, Any]


def write_dataset(directory: Path, size: str, image_count: int, names: list[str]) -> Path:
    """Write `image_count` labelled demo scenes of `SIZES[size]` to `directory`, and return it."""
    width, height, suffix = SIZES[size]
    for part in ("images", "labels"):
        (directory / part).mkdir(parents=True)
    for image_index in range(image_count):
        pixels, labels = draw_scene(f"benchmark {image_index}", is_dusk=True)
        cv2.imwrite(str(directory / f"images/{image_index}.{suffix}"), cv2.resize(pixels[..., ::-1], (width, height)))
        label_lines = [row for row in labels.splitlines(keepends=True) if int(row.split()[0]) < len(names)]
        (directory / f"labels/{image_index}.txt").write_text("".join(label_lines))
    # Ultralytics requires a train split. If it equalled the val split, yolonsa would hold out part of it.
    (directory / "train/images").mkdir(parents=True)
    shutil.copy(directory / f"images/0.{suffix}", directory / "train/images")
    content = {"path": str(directory), "train": "train/images", "val": "images", "names": names}
    (directory / "data.yaml").write_text(yaml.safe_dump(content))
    return directory


def call_api(implementation: str, verb: str, keys: Keys) -> float | None:
    """Call `verb` of "yolonsa", "ultralytics" or "tuned" Ultralytics. Return AP50 for val."""
    if implementation == "yolonsa":
        result = getattr(yolonsa, verb)(**keys)
        return result.source.ap50 if verb == "val" else None
    from ultralytics import YOLO
    from ultralytics.utils import torch_utils

    keys = dict(keys)
    if implementation == "tuned":
        torch_utils.NUM_THREADS, keys["batch"] = os.cpu_count(), 16
    result = getattr(YOLO(keys.pop("model")), verb)(**keys)
    return 100 * result.box.map50 if verb == "val" else None


def time_python(implementation: str, verb: str, keys: Keys, repeats: int) -> tuple[float, float | None]:
    """Return the median seconds and the AP50 of `call_api` in a new process, after one warm-up call."""
    output = run_command([sys.executable, __file__, "--call", json.dumps([implementation, verb, keys, repeats])])
    seconds, ap50 = json.loads(output.splitlines()[-1])
    return seconds, ap50


def time_command(program: str, verb: str, keys: Keys, repeats: int) -> float:
    """Return the median seconds of the command `program verb keys`."""
    command = [str(Path(sys.executable).with_name(program)), verb, *(f"{key}={value}" for key, value in keys.items())]
    return measure_median_seconds(lambda: run_command(command), repeats)


def measure_median_seconds(function: Callable[[], object], repeats: int) -> float:
    """Return the median duration of `repeats` calls of `function`."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_command(command: list[str]) -> str:
    """Return the standard output of `command`, or exit if it fails."""
    completed = subprocess.run(command, capture_output=True, text=True)
    if completed.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{completed.stdout[-2000:]}{completed.stderr[-2000:]}")
    return completed.stdout


def print_comparison(title: str, verb: str, keys: Keys, directory: Path, repeats: int) -> None:
    """Time `verb` in every implementation, and print one Markdown table row."""
    common_keys = {"iou": 0.6, "max_det": 100, "project": str(directory / "runs")}
    ultralytics_keys = (
        keys | {"val": common_keys | {"plots": False}, "predict": common_keys | {"verbose": False}, "export": {}}[verb]
    )
    if verb == "export":  # both write next to the weights, so each gets a copy
        ultralytics_keys["model"] = str(shutil.copy(keys["model"], directory / "ultralytics.pt"))
    command_seconds = [
        time_command("yolonsa", verb, keys, repeats),
        time_command("yolo", verb, ultralytics_keys, repeats),
    ]
    (yolonsa_seconds, yolonsa_ap50), (ultralytics_seconds, ultralytics_ap50) = (
        time_python("yolonsa", verb, keys, repeats),
        time_python("ultralytics", verb, ultralytics_keys, repeats),
    )
    tuned_seconds = "" if verb == "export" else f"{time_python('tuned', verb, ultralytics_keys, repeats)[0]:.2f}"
    columns = [
        title,
        *(f"{seconds:.2f}" for seconds in (*command_seconds, yolonsa_seconds, ultralytics_seconds)),
        tuned_seconds,
        f"{ultralytics_seconds / yolonsa_seconds:.1f}x",
    ]
    print(
        "|",
        " | ".join([*columns, f"{yolonsa_ap50:.1f}, {ultralytics_ap50:.1f}" if verb == "val" else ""]),
        "|",
        flush=True,
    )


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path, nargs="*", help="YOLO weights")
    parser.add_argument("--small", type=int, default=200, help="number of 640 x 380 JPEGs")
    parser.add_argument("--large", type=int, default=40, help="number of 2048 x 1024 PNGs")
    parser.add_argument("--verbs", nargs="+", default=["val", "predict", "export"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=1, help="runs of each measurement; the median is shown")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        implementation, verb, keys, repeats = json.loads(arguments.call)
        ap50 = call_api(implementation, verb, keys)
        print(json.dumps([measure_median_seconds(lambda: call_api(implementation, verb, keys), repeats), ap50]))
        return
    if not arguments.weights:
        parser.error("give at least one weights file")
    from yolonsa.detectors.loading import load_detector

    for weights in arguments.weights:
        detector, imgsz = load_detector(weights)
        print(f"\n{weights}, imgsz={imgsz}, device={arguments.device}, {os.cpu_count()} cores, drawn data\n")
        print(
            "| task | command | Ultralytics command | Python | Ultralytics Python | tuned | speed-up in Python "
            "| AP50: yolonsa, Ultralytics |"
        )
        print("|---|---|---|---|---|---|---|---|")
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            # A temporary Ultralytics settings directory, with fonts so that it downloads none.
            os.environ["YOLO_CONFIG_DIR"] = temporary_directory
            (directory / "Ultralytics").mkdir()
            for font in ("Arial.ttf", "Arial.Unicode.ttf"):
                shutil.copy(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), directory / "Ultralytics" / font)
            keys = {
                "model": str(shutil.copy(weights, directory / "yolonsa.pt")),
                "imgsz": imgsz,
                "device": arguments.device,
            }
            cases: list[tuple[str, str, Keys]] = []
            for size, (width, height, suffix) in SIZES.items():
                if image_count := getattr(arguments, size):
                    data = write_dataset(directory / size, size, image_count, detector.names)
                    images = f"{image_count} {width} x {height} {suffix.upper()}s"
                    predict = {"source": str(data / "images"), "project": str(directory / "runs")}
                    cases += [
                        (f"val, {images}", "val", {"data": str(data / "data.yaml")}),
                        (f"predict, {images}", "predict", predict | {"save": True}),
                        (f"predict save=False, {images}", "predict", predict | {"save": False}),
                    ]
            cases.append(("export to ONNX (yolonsa includes verification)", "export", {"format": "onnx"}))
            for title, verb, verb_keys in cases:
                if verb in arguments.verbs:
                    print_comparison(title, verb, keys | verb_keys, directory, arguments.repeats)


if __name__ == "__main__":
    main()
