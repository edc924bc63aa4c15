"""Time `check` on many label files, and a comparison of freezing choices against separate runs.

python benchmarks/experiments.py check 140000
python benchmarks/experiments.py freeze data=cars.yaml model=yolo-mnv3s imgsz=384 virtual.steps=400 real.steps=60
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

FREEZE_VALUES = ("none", "head", "backbone", "neck+head")
DISTINCT_IMAGE_COUNT = 200


def time_command(*arguments: str) -> float:
    """Run `yolonsa` with `arguments`, and return the wall-clock seconds."""
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("yolonsa"), *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def write_dataset(directory: Path, image_count: int) -> Path:
    """Write a dataset in VW-PPE's layout: hard-linked 1088 x 612 PNG files, each with a label file of 20 boxes."""
    random = np.random.default_rng(0)
    for index in range(image_count):
        image = directory / ("train" if index % 10 else "val") / f"{index // 1000:03}" / f"{index:06}.png"
        image.parent.mkdir(parents=True, exist_ok=True)
        original = directory / f"{index % DISTINCT_IMAGE_COUNT}.png"
        if not original.exists():
            cv2.imwrite(str(original), cv2.resize(random.integers(0, 256, (77, 136, 3), np.uint8), (1088, 612)))
        os.link(original, image)
        rows = enumerate(random.uniform(0.1, 0.4, (20, 4)).tolist())
        lines = (f"{row % 7} {x + 0.3:.6f} {y + 0.3:.6f} {w:.6f} {h:.6f}\n" for row, (x, y, w, h) in rows)
        image.with_suffix(".txt").write_text("".join(lines))
    (directory / "data.yaml").write_text("names: [a, b, c, d, e, f, g]\ntrain: train\nval: val\n")
    return directory / "data.yaml"


def time_check(directory: Path, image_count: int) -> None:
    """Print the duration and peak memory of `check` on `image_count` images."""
    seconds = time_command("check", f"data={write_dataset(directory / 'data', image_count)}", f"project={directory}")
    peak_gib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"check of {image_count:,} label files: {seconds:.1f} s, {peak_gib:.2f} GiB")


def time_freezing(directory: Path, keys: list[str]) -> None:
    """Print the duration of one sweep over `FREEZE_VALUES` and of the equivalent separate runs."""
    keys = ["scheme=ycvr", f"project={directory}", *keys]
    sweep_seconds = time_command("compare", f"freeze={','.join(FREEZE_VALUES)}", *keys)
    separate_seconds = sum(time_command("train", f"freeze={parts}", *keys) for parts in FREEZE_VALUES)
    print(
        f"compare: {sweep_seconds:.0f} s; four train calls: {separate_seconds:.0f} s; "
        f"ratio {sweep_seconds / separate_seconds:.2f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        match sys.argv[1:]:
            case ["check", image_count]:
                time_check(Path(temporary_directory), int(image_count))
            case ["freeze", *keys]:
                time_freezing(Path(temporary_directory), keys)
            case _:
                sys.exit(__doc__)
