"""Compare the images that `label pick=` selects with the same number of random images. Prints Markdown.

python benchmarks/picking.py cars.yaml runs/train/weights/best.pt

The weights must not be trained on the target's labels. They select among its training images, and are then fine-tuned
on the ground truth of each selection. The random selection varies with the seed; the picked one does not.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import yolonsa

# isort: split
from ultralytics_baseline import write_dataset_copy

from yolonsa.config import parse_train_config
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.splits.selection import select_splits
from yolonsa.detectors.loading import load_detector
from yolonsa.engine import train


def main(options: argparse.Namespace, temporary_directory: Path) -> None:
    """Fine-tune on each selection for every seed, and print the scores."""
    data = load_data(options.data, None, None)
    splits = select_splits(data, {"labelled"})
    photos, val = splits.streams["labelled"], splits.val["target"]
    image_directory = write_dataset_copy({"train": photos}, data.names, temporary_directory / "all").parent / "train"
    for path in [*image_directory.glob("*.txt"), image_directory.with_name("data.yaml")]:
        path.unlink()  # pick= skips labelled images
    picked_paths = yolonsa.label(
        model=options.model, source=image_directory, pick=options.count, project=temporary_directory / "runs"
    ).picked
    picked = [photos[int(path.stem)] for path in picked_paths]
    keys = {"model": options.model, "imgsz": load_detector(options.model)[1], "project": temporary_directory / "runs"}
    keys |= {"scheme": "source", "steps": options.steps, "lr_scale": 0.25}

    print("| selection | objects | AP50 | per seed |\n|---|---|---|---|")
    for strategy in ("picked", "random"):
        object_counts, scores = [], []
        for seed in range(options.seeds):
            selected = picked if strategy == "picked" else random.Random(seed).sample(photos, len(picked))
            data_file = write_dataset_copy(
                {"train": selected, "val": val}, data.names, temporary_directory / f"{strategy}-{seed}"
            )
            scores.append(
                train.train(parse_train_config(keys | {"data": data_file, "seed": seed})).stages[-1].source.ap50
            )
            object_counts.append(sum(int((photo.classes >= 0).sum()) for photo in selected))
        seed_scores = ", ".join(f"{score:.1f}" for score in scores)
        print(
            f"| {strategy} | {statistics.mean(object_counts):.0f} | {statistics.mean(scores):.1f} | {seed_scores} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("model", type=Path)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=3)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args(), Path(temporary_directory))
