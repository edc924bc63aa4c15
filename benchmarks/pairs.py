"""Write the fog and PPE pairs of docs/benchmarks.md to a directory.

python benchmarks/pairs.py DATA OUT    # DATA contains dhaka/ and site-ppe/
"""

import argparse
import shutil
from pathlib import Path

import cv2
import numpy as np
import yaml

from yolonsa.datasets.demo.dataset import draw_dataset

CAR_CLASSES = dict.fromkeys(["car", "minivan", "suv", "van", "taxi", "policecar"], "car")
OTHER_CLASSES = ["bus", "rickshaw", "three wheelers -CNG-"]
PPE_DEV_IMAGE_COUNT = 100  # the last training images, held out for model selection


def add_fog(image: np.ndarray) -> np.ndarray:
    """Blend `image` (H, W, 3) with grey fog that is densest at the top."""
    transmission = np.interp(np.linspace(0, 1, len(image)), [0.45, 1], [0.15, 0.7])[:, None, None]
    return (transmission * image + (1 - transmission) * 220).round().astype(np.uint8)


def write_fog_pair(dhaka_directory: Path, output_directory: Path) -> None:
    """Write a clear source domain, a foggy target domain, fog.yaml and fog-dev.yaml."""
    image_paths = {split: sorted((dhaka_directory / "images" / split).iterdir()) for split in ("train", "dev", "val")}
    parts = {
        "clear/train": image_paths["train"][::2],
        "clear/val": image_paths["dev"],
        "fog/train": image_paths["train"][1::2],
    }
    for part, images in (parts | {"fog/dev": image_paths["dev"], "fog/val": image_paths["val"]}).items():
        directory = output_directory / "fog" / part
        directory.mkdir(parents=True, exist_ok=True)
        for image in images:
            shutil.copyfile(
                dhaka_directory / "labels" / image.parent.name / f"{image.stem}.txt", directory / f"{image.stem}.txt"
            )
            if part.startswith("fog"):
                cv2.imwrite(str(directory / image.name), add_fog(cv2.imread(str(image))))
            else:
                shutil.copyfile(image, directory / image.name)
    labels = {"format": "yolo", "names": (dhaka_directory / "classes.txt").read_text().splitlines(), "train": "train"}
    labels["classes"] = CAR_CLASSES | {name: name for name in OTHER_CLASSES}
    for name, split in (("fog", "val"), ("fog-dev", "dev")):
        source, target = labels | {"path": "fog/clear", "val": "val"}, labels | {"path": "fog/fog", "val": split}
        (output_directory / f"{name}.yaml").write_text(
            yaml.dump({"names": ["car", *OTHER_CLASSES], "source": source, "target": target})
        )


def write_ppe_pair(site_directory: Path, output_directory: Path) -> None:
    """Write drawn workers as the source domain, ppe.yaml and ppe-dev.yaml."""
    demo_config = yaml.safe_load(draw_dataset(output_directory / "workers", target_train=0, target_val=1).read_text())
    classes = {"helmet": "helmet", "high-visibility vest": "vest", "person": "person"}
    source = demo_config["source"] | {
        "path": f"workers/{demo_config['source']['path']}",
        "names": demo_config["names"],
        "classes": classes,
    }
    photos = sorted((site_directory / "train" / "images").iterdir())
    for name, image_paths in (("train", photos[:-PPE_DEV_IMAGE_COUNT]), ("dev", photos[-PPE_DEV_IMAGE_COUNT:])):
        (output_directory / f"ppe-{name}.txt").write_text("".join(f"{photo}\n" for photo in image_paths))
    names = yaml.safe_load((site_directory / "data.yaml").read_text())["names"]
    for name, val in (("ppe", str(site_directory / "valid" / "images")), ("ppe-dev", "ppe-dev.txt")):
        target = {"format": "yolo", "path": ".", "names": names, "train": "ppe-train.txt", "val": val}
        (output_directory / f"{name}.yaml").write_text(
            yaml.dump({"names": [*classes.values()], "source": source, "target": target})
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    write_fog_pair(arguments.data.resolve() / "dhaka", arguments.out)
    write_ppe_pair(arguments.data.resolve() / "site-ppe", arguments.out)
