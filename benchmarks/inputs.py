"""CPU time and peak memory for videos, several sources and transparent renders, at two sizes each.

    python benchmarks/inputs.py

The data is drawn, and every measurement starts with an empty cache. "command" is a whole process. "Python" is a call
in a process that has imported everything. "sampling" is a process that only samples the video's frames.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import yaml

import yolonsa

FPS, VIDEO_SIZE, IMAGE_SIZE = 30, (640, 360), (160, 96)
SAMPLING_CODE = "import sys; from yolonsa.datasets.video.frame_cache import load_clip; load_clip(sys.argv[1])"
Keys = dict[str, Any]


def draw_texture(seed: int, size: tuple[int, ...]) -> np.ndarray:
    """Return (H, W, 3) smooth noise of `size`, as (width, height)."""
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (size[1] // 16, size[0] // 16, 3), np.uint8), size)


def write_source(directory: Path, image_count: int, label_format: str = "yolo", is_transparent: bool = False) -> Keys:
    """Write images with one central box each, and return their entry of `source:`."""
    directory.mkdir()
    (width, height), alpha = IMAGE_SIZE, np.zeros(IMAGE_SIZE[::-1], np.uint8)
    alpha[height // 4 : 3 * height // 4, width // 4 : 3 * width // 4] = 255
    for index in range(image_count):
        pixels = draw_texture(index + image_count * (label_format == "coco"), IMAGE_SIZE)
        cv2.imwrite(str(directory / f"{index}.png"), np.dstack([pixels, alpha]) if is_transparent else pixels)
        if label_format == "yolo":
            (directory / f"{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    if label_format == "coco":
        box = [width / 4, height / 4, width / 2, height / 2]
        content = {
            "images": [{"id": index, "file_name": f"{index}.png"} for index in range(image_count)],
            "annotations": [{"image_id": index, "category_id": 1, "bbox": box} for index in range(image_count)],
            "categories": [{"id": 1, "name": "crate"}],
        }
        (directory / "labels.json").write_text(json.dumps(content))
    return {"format": label_format, "path": str(directory), "train": ".", "val": []}


def write_video(path: Path, seconds: int) -> str:
    """Write a pan across a new texture every ten seconds, and return the path."""
    writer, (width, height) = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), FPS, VIDEO_SIZE), VIDEO_SIZE
    for seed in range(seconds // 10):
        texture = draw_texture(seed, (width + 20 * FPS, height))
        for left in range(0, 20 * FPS, 2):
            writer.write(texture[:, left : left + width].copy())  # OpenCV reads past the end of a strided view
    writer.release()
    return str(path)


def write_case(name: str, factor: int, directory: Path) -> tuple[str, str, Keys]:
    """Write the data of one case at `factor` times its small size, and return its title, verb and keys."""
    keys: Keys = {"data": str(directory / "data.yaml"), "project": str(directory / "runs")}
    if name == "video":
        title, verb = f"a video of {20 * factor} s", "check"
        sources = [write_source(directory / "a", 20)]
        keys["target"] = write_video(directory / "site.mp4", 20 * factor)
    elif name == "sources":
        title, verb = f"2 sources of {200 * factor:,} images", "check"
        sources = [write_source(directory / "a", 200 * factor), write_source(directory / "b", 200 * factor, "coco")]
        sources[1]["weight"] = 3
    else:
        title, verb = f"{16 * factor} transparent renders, 1 epoch", "train"
        sources = [write_source(directory / "a", 16 * factor, is_transparent=True)]
        keys |= {"target": write_video(directory / "site.mp4", 10), "scheme": "source", "relight": 0.75, "epochs": 1}
        keys |= {"model": "yolo11n.yaml", "imgsz": 96, "batch": 8, "device": "cpu"}
    (directory / "data.yaml").write_text(yaml.safe_dump({"names": ["crate"], "source": sources}))
    return title, verb, keys


def measure_process(arguments: list[str], cache_directory: Path) -> str:
    """Run Python with `arguments`, and return the columns of its CPU seconds and its peak MiB."""
    # A child's peak includes its parent's memory at the fork, so a small process starts and measures it.
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(f'{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f}')"
    )
    command = [sys.executable, "-c", code, sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | {"YOLONSA_CACHE": str(cache_directory)}, text=True).strip()


def measure_call(verb: str, keys: Keys, cache_directory: Path) -> str:
    """Call `verb` in this process, and return the column of its CPU seconds."""
    os.environ["YOLONSA_CACHE"] = str(cache_directory)
    start = time.process_time()
    getattr(yolonsa, verb)(**keys)
    return f"{time.process_time() - start:.1f}"


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", default=["video", "sources", "transparent"])
    rows, imported_verbs = [], set()
    for name in parser.parse_args().cases:
        for factor in (1, 10):
            with TemporaryDirectory() as temporary_directory:
                directory = Path(temporary_directory)
                title, verb, keys = write_case(name, factor, directory)
                if verb not in imported_verbs:
                    measure_call(verb, keys, directory / "warm-up")
                    imported_verbs.add(verb)
                command = ["-m", "yolonsa", verb, *(f"{key}={value}" for key, value in keys.items())]
                columns = [measure_call(verb, keys, directory / "python"), measure_process(command, directory / "cli")]
                sampling = ["-c", SAMPLING_CODE, keys.get("target", "")]
                columns.append(measure_process(sampling, directory / "sampling") if name == "video" else " | ")
                rows.append(f"| `{verb}`, {title} | {' | '.join(columns)} |")
    print(
        "\n| input | Python, s | command, s | command, MiB | sampling, s | sampling, MiB |\n|---|---|---|---|---|---|"
    )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
