"""Time and peak memory of indexing YOLO datasets of growing size, and one large BDD100K label file.

python benchmarks/indexing.py --images 14000 140000 --bdd-mb 1024
"""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from random import Random

import cv2
import numpy as np

from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.fingerprints import compute_fingerprint
from yolonsa.datasets.splits.selection import select_splits

BOXES_PER_IMAGE = 10
IMAGES_PER_DIRECTORY = 1000  # hard links to one file, which minimises disk usage


def link_images(paths: list[Path], width: int, height: int) -> None:
    """Create a black image at each of `paths`."""
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % IMAGES_PER_DIRECTORY:
            os.link(paths[index - index % IMAGES_PER_DIRECTORY], path)
        else:
            cv2.imwrite(str(path), np.zeros((height, width, 3), np.uint8))


def write_yolo_dataset(directory: Path, image_count: int) -> str:
    """Write `image_count` images with YOLO labels, and return the content of their data file."""
    rng = Random(0)
    images = [directory / f"train/{index // IMAGES_PER_DIRECTORY:03}/{index:06}.png" for index in range(image_count)]
    link_images(images, 1088, 612)
    for image in images:
        boxes = (" ".join(f"{rng.uniform(0.2, 0.4):.6f}" for _ in range(4)) for _ in range(BOXES_PER_IMAGE))
        image.with_suffix(".txt").write_text("".join(f"{rng.randrange(3)} {box}\n" for box in boxes))
    return "names: [a, b, c]\nsource: {train: train, val: []}"


def write_bdd_dataset(directory: Path, megabytes: int) -> str:
    """Write labels like the 2018 release's (18 boxes per frame, lanes), and return the data file's content."""
    rng, names = Random(0), []
    attributes = {"occluded": False, "truncated": False, "trafficLightColor": "none"}
    lane = {"category": "lane", "poly2d": [{"vertices": [[503.674413, 373.137193]] * 4, "types": "LCCC"}]}
    with (directory / "bdd100k_labels_images_train.json").open("w") as file:
        while file.tell() < megabytes * 2**20:
            corners = [(round(rng.uniform(0, 1200), 6), round(rng.uniform(0, 650), 6)) for _ in range(18)]
            boxes = [{"x1": x, "y1": y, "x2": x + 64, "y2": y + 32} for x, y in corners]
            labels = [{"category": "car", "attributes": attributes, "manualShape": True, "box2d": box} for box in boxes]
            frame = {
                "name": f"{len(names):08}.jpg",
                "attributes": {"timeofday": "daytime"},
                "labels": labels + [lane] * 9,
            }
            file.write(("," if names else "[") + json.dumps(frame, indent=4))
            names.append(str(frame["name"]))
        file.write("]")
    link_images([directory / "images/100k/train" / name for name in names], 1280, 720)
    return "names: [car]\nsource: {format: bdd100k, train: train, val: [], only: {timeofday: daytime}}"


def time_indexing(data_file: str) -> str:
    """Time listing, label parsing, image validation and fingerprinting, and return the Markdown columns."""
    start = time.process_time()
    records = select_splits(load_data(data_file), {"source"}).streams["source"]
    compute_fingerprint(records)
    seconds, peak_mib = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{len(records):,} | {sum(len(record.boxes) for record in records):,} | {seconds:.1f} | {peak_mib:,.0f}"


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[14_000, 140_000])
    parser.add_argument("--bdd-mb", type=int, nargs="*", default=[1024])
    arguments = parser.parse_args()
    cases = [("YOLO", write_yolo_dataset, image_count) for image_count in arguments.images]
    cases += [(f"BDD100K, {size:,} MiB", write_bdd_dataset, size) for size in arguments.bdd_mb]
    print("| labels | images | boxes | CPU seconds | peak MiB |\n|---|---|---|---|---|")
    for name, write_dataset, size in cases:
        # One process per case isolates its peak memory.
        context = multiprocessing.get_context("forkserver")
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as executor:
            file = Path(directory, "data.yaml")
            file.write_text(write_dataset(Path(directory), size))
            os.sync()  # excludes write-back from the timing
            print(f"| {name} | {executor.submit(time_indexing, str(file)).result()} |", flush=True)


if __name__ == "__main__":
    main()
