"""The run that follows `label pick=N`: its target, which is the dataset of the picked images, and its other keys."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolonsa.config import TrainConfig
from yolonsa.datasets.data_file import DomainPair, load_data
from yolonsa.datasets.domain import Domain
from yolonsa.datasets.layout import find_dataset_directory, get_directory_split, is_inside, iterate_ancestors
from yolonsa.datasets.video.decoding import is_video
from yolonsa.engine.pipeline.manifest import Manifest
from yolonsa.errors import YolonsaError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NextRun:
    """The data of the next run.

    Attributes:
        target: The dataset that contains the images of `source=`, with its labels and its val split.
        keys: `data` and `root` of the run that trained the model, if it has a source domain.
        drawn: Whether the target's images are drawn.
    """

    target: Domain
    keys: dict[str, str]
    drawn: bool

    def build_data_file(self, correction_directory: Path) -> dict[str, Any]:
        """Return the content of a data file for `target` with the labels in `correction_directory` added."""
        config, root = self.target.config, str(self.target.reader.root)
        keys = config.model_dump(exclude_defaults=True, exclude={"path"})
        keys["corrections"] = [*config.corrections, os.path.abspath(correction_directory)]
        content = {"names": self.target.reader.default_names} | ({"drawn": True} if self.drawn else {})
        # A domain's own `path` declares that all of that directory is the dataset.
        if root in self.target.list_directories():
            return content | {"target": {"path": root} | keys}
        return content | {"path": root, "target": keys}


def plan_next_run(weights_path: Path, names: list[str], source_path: Path, images: list[str]) -> NextRun:
    """Find the dataset of `images`: the target of the run that wrote `weights_path`, or else the one around them.

    Args:
        weights_path: The value of `model=`.
        names: The model's class names.
        source_path: The absolute value of `source=`.
        images: The images under `source_path`.
    """
    keys: dict[str, str] = {}
    try:
        keys, data = _load_run_data(weights_path.absolute().parent.parent, names)
        if data and data.target and _contains_any_image(data.target, images):
            return NextRun(data.target, keys, data.drawn)
    except YolonsaError as error:
        logger.warning("The data of the run that trained %s is not used: %s", weights_path, error)
    data = load_data(None, _find_target_directory(source_path), names=names)
    assert data.target
    return NextRun(data.target, keys, data.drawn)


def _load_run_data(run_directory: Path, names: list[str]) -> tuple[dict[str, str], DomainPair | None]:
    if not (run_directory / "weights").is_dir() or not (manifest := Manifest.load(run_directory, TrainConfig())):
        return {}, None
    config, working_directory = manifest.resolve_paths()[0], manifest.working_directory
    data = load_data(config.data, config.target, config.root, names, working_directory)
    if not (config.data and data.source):
        return {}, data
    root = config.root and str(working_directory / Path(config.root).expanduser())
    return {"data": config.data} | ({"root": root} if root else {}), data


def _contains_any_image(domain: Domain, images: list[str]) -> bool:
    domain_images = {os.path.realpath(image) for split in ("train", "val") for image in domain.list_images(split)}
    return not domain_images.isdisjoint(map(os.path.realpath, images))


def _find_target_directory(source_path: Path) -> str:
    """Return `site` for `site/train/images` if `site` has another split, else the source's directory or video."""
    directory = str(source_path if source_path.is_dir() else source_path.parent)
    root = find_dataset_directory(directory, directory)
    for ancestor in map(Path, iterate_ancestors(directory)):
        if is_inside(str(ancestor.parent), root) and get_directory_split(ancestor.name):
            splits = {get_directory_split(sibling.name) for sibling in ancestor.parent.iterdir() if sibling.is_dir()}
            if len(splits - {None}) > 1:
                return root
    return str(source_path) if is_video(source_path.name) else directory
