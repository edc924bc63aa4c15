"""Shared fixtures: a dataset of coloured blocks, a tiny YOLO architecture, and weights trained on such blocks."""

import json

import cv2
import numpy as np
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

from yolonsa.boxes import Boxes
from yolonsa.detectors.loading import build_detector

COLOURS = {"red": (230, 30, 30), "blé": (30, 30, 230)}
TINY_ARCHITECTURE = {
    "backbone": [[-1, 1, "Conv", [width, 3, stride]] for width, stride in [(8, 2), (16, 2), (32, 2), (32, 1), (32, 1)]],
    "head": [[-1, 1, "Conv", [32, 3, 2]], [[4, 5], 1, "Detect", ["nc"]]],
}


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Use a temporary cache directory, and limit each worker and its child processes to one thread."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLONSA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def _restore_thread_count():
    """Undo Ultralytics' change of the thread count, which alters the rounding of later tests' weights."""
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


def draw_block_scene(generator, height, width):
    """Return an RGB image with one block of each colour, in separate halves, and their xyxy boxes in pixels."""
    image = cv2.resize(generator.integers(80, 170, (4, 4, 3), np.uint8), (width, height))
    boxes = []
    for half_index, colour in zip(generator.permutation(2), COLOURS.values(), strict=True):
        size = generator.uniform(0.2, 0.36, 2) * max(height, width)
        region_size = np.array([width / 2, height] if width >= height else [width, height / 2])
        corner = generator.uniform(0, region_size - size) + half_index * (np.array([width, height]) - region_size)
        left, top, right, bottom = np.concatenate([corner, corner + size]).round().astype(int).tolist()
        image[top:bottom, left:right] = colour
        boxes.append([left, top, right, bottom])
    return image, np.array(boxes, np.float32)


@pytest.fixture(scope="session")
def block_dataset(tmp_path_factory):
    """A directory with data.yaml, whose class names differ from the model's in order and letter case."""
    directory, generator = tmp_path_factory.mktemp("blocks"), np.random.default_rng(1)
    for split in ("renders/train", "renders/val", "photos/train", "photos/val"):
        for subdirectory in ("images", "labels"):
            (directory / split / subdirectory).mkdir(parents=True)
        for index, (height, width) in enumerate([(120, 192), (192, 120), (160, 160)] * 3):
            image, boxes = draw_block_scene(generator, height, width)
            cv2.imwrite(str(directory / split / "images" / f"{index}.png"), image[..., ::-1])
            rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / ([width, height] * 2)
            np.savetxt(directory / split / "labels" / f"{index}.txt", np.hstack([[[1], [0]], rows]), "%g")
    splits = {"train": "train/images", "val": "val/images"}
    content = {"names": ["Blé", "RED"], "source": {"path": "renders", **splits}, "target": {"path": "photos", **splits}}
    (directory / "data.yaml").write_text(yaml.safe_dump(content))
    return directory


@pytest.fixture(scope="session")
def write_video():
    """Write RGB `frames`, or else `frame_count` unrelated block scenes of 96 x 64 pixels that follow from `seed`."""

    def write(path, frames=None, seed=0, frame_count=8, fps=2, codec="mp4v"):
        generator = np.random.default_rng(seed)
        frames = frames or [draw_block_scene(generator, 64, 96)[0] for _ in range(frame_count)]
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), fps, frames[0].shape[1::-1])
        for frame in frames:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
        return path

    return write


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The path of a YAML model small enough to train in seconds."""
    path = tmp_path_factory.mktemp("model") / "tiny.yaml"
    path.write_text(yaml.safe_dump(TINY_ARCHITECTURE | {"nc": 2}))
    return path


@pytest.fixture(scope="session")
def block_weights(tmp_path_factory, tiny_model):
    directory, generator, steps = tmp_path_factory.mktemp("weights"), np.random.default_rng(0), 400
    torch.manual_seed(0)
    detector = build_detector(str(tiny_model), list(COLOURS), False).train()
    optimiser = torch.optim.Adam(detector.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-2, steps)
    for _ in range(steps):
        images, boxes = map(np.stack, zip(*(draw_block_scene(generator, 64, 64) for _ in range(8)), strict=True))
        targets = Boxes(torch.from_numpy(boxes), torch.arange(2).expand(8, 2), torch.ones(8, 2))
        outputs = detector(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        optimiser.zero_grad()
        sum(detector.losses(outputs, targets).values()).backward()
        optimiser.step()
        schedule.step()
    detector.save(directory / "best.pt", 64)
    return directory / "best.pt"


@pytest.fixture(scope="session")
def tiny_vit_directory(tmp_path_factory):
    """A directory for foundation=, with a tiny randomly initialised ViT."""
    directory = tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    model = timm.create_model("test_vit")
    save_file(model.state_dict(), directory / "model.safetensors")
    hub_config = {"architecture": "test_vit", "pretrained_cfg": model.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(hub_config))
    return directory


@pytest.fixture(scope="session")
def network_blocker_code():
    """Code for a child process that makes every network call fail and reports it on stdout."""
    return """
import sys
def audit(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        print("tried the network")
        raise OSError("Network is unreachable")
sys.addaudithook(audit)
"""
