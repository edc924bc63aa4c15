"""Parameters, training step time and peak memory of each detector, compared with its reference library.

    python benchmarks/detectors.py --device cpu --size 384 224 --batch 16

Both run the same architecture on the same images and boxes, with the same precision and memory layout, and
neither steps an optimiser. YOLOv4 has no library: its reference is the network alone, with no loss.
"""

import argparse
import resource
import statistics
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList

from yolonsa.boxes import Boxes
from yolonsa.detectors import zoo
from yolonsa.detectors.architectures import deformable_detr, faster_rcnn, fcos
from yolonsa.detectors.geometry import to_centred
from yolonsa.detectors.loading import build_detector
from yolonsa.detectors.protocol import Detector
from yolonsa.detectors.yolo.detector import YoloDetector
from yolonsa.engine.acceleration.devices import autocast, select_device

CLASS_NAMES = ["car", "bus", "person"]
OBJECTS_PER_IMAGE = 8
Step = tuple[nn.Module, Callable[[], Tensor]]  # a network and a function that computes its loss


class PyramidBackbone(nn.Module):
    """A detector's backbone and pyramid, with the interface of a torchvision backbone."""

    def __init__(self, detector: nn.Module, strides: list[int], channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(detector.backbone, detector.pyramid)
        self.strides, self.out_channels = strides, channels

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map `images` (B, 3, H, W) to one feature map per stride."""
        levels = self.body(images)[-len(self.strides) :]
        return OrderedDict(zip((f"features{stride}" for stride in self.strides), levels, strict=True))


class IdentityTransform(nn.Module):
    """Replaces torchvision's resizing and padding, which the timed step excludes."""

    def forward(self, images: Tensor, targets: list[dict]) -> tuple[ImageList, list[dict]]:
        """Wrap `images` (B, 3, H, W) without modifying them."""
        return ImageList(images, [tuple(images.shape[2:])] * len(images)), targets

    def postprocess(self, detections: list[dict], *sizes: object) -> list[dict]:
        """Return `detections` without rescaling."""
        return detections


def build_torchvision_step(detector: Detector, images: Tensor, targets: Boxes) -> Step:
    """Build the torchvision equivalent of `detector`, sharing its backbone."""
    if isinstance(detector, fcos.Fcos):
        network = detection.FCOS(PyramidBackbone(detector, list(fcos.STRIDES), fcos.CHANNELS), len(CLASS_NAMES) + 1)
    else:
        config = detector.config
        network = detection.FasterRCNN(
            PyramidBackbone(detector, list(config.anchors), config.pyramid_channels or 512),
            rpn_anchor_generator=AnchorGenerator(
                tuple(config.anchors.values()), (faster_rcnn.ASPECTS,) * len(config.anchors)
            ),
            rpn_pre_nms_top_n_train=5 * config.train_proposal_count // len(config.anchors),
            rpn_post_nms_top_n_train=config.train_proposal_count,
            rpn_fg_iou_thresh=config.anchor_iou,
            box_roi_pool=detector.pooling,
            box_head=detector.box_head,
            box_predictor=FastRCNNPredictor(config.hidden_size, len(CLASS_NAMES) + 1),
            box_batch_size_per_image=config.roi_sample_count,
        )
    network.transform = IdentityTransform()
    labels = [
        {"boxes": boxes, "labels": classes + 1} for boxes, classes in zip(targets.xyxy, targets.classes, strict=True)
    ]
    return network, lambda: sum(network(images, labels).values())


def build_library_step(detector: Detector, images: Tensor, targets: Boxes) -> Step:
    """Build the reference implementation of `detector` and its loss on `images` (B, 3, H, W)."""
    normalised_boxes = to_centred(targets.xyxy) / images.new_tensor([images.shape[3], images.shape[2]] * 2)
    if isinstance(detector, faster_rcnn.FasterRcnn | fcos.Fcos):
        return build_torchvision_step(detector, images, targets)
    if isinstance(detector, deformable_detr.DeformableDetr):
        from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection

        variant = {"two_stage": True, "with_box_refine": True, "auxiliary_loss": True, "num_labels": len(CLASS_NAMES)}
        network = DeformableDetrForObjectDetection(DeformableDetrConfig(**deformable_detr.TRANSFORMER, **variant))
        network.model.backbone.model = detector.backbone
        labels = [
            {"class_labels": classes, "boxes": boxes}
            for classes, boxes in zip(targets.classes, normalised_boxes, strict=True)
        ]
        return network, lambda: network(images, labels=labels).loss
    if isinstance(detector, YoloDetector):
        from ultralytics.cfg import get_cfg

        detector.network.args = get_cfg()
        image_indices = torch.arange(len(images), device=images.device).repeat_interleave(OBJECTS_PER_IMAGE)
        batch = {
            "img": images,
            "batch_idx": image_indices,
            "cls": targets.classes.flatten(),
            "bboxes": normalised_boxes.flatten(0, 1),
        }
        return detector.network, lambda: detector.network(batch)[0].sum()
    return detector, lambda: detector(images).tensors["rows"].mean()


def measure_model(model: str, options: argparse.Namespace) -> str:
    """Time both implementations of `model`, and return its Markdown table row."""
    device = select_device(options.device)
    torch.manual_seed(0)
    size = torch.tensor(options.size)
    images = torch.rand(options.batch, *options.size[::-1], 3, device=device).permute(0, 3, 1, 2)
    corners, sides = (torch.rand(options.batch, OBJECTS_PER_IMAGE, 2) * size for _ in range(2))
    classes = torch.randint(len(CLASS_NAMES), (options.batch, OBJECTS_PER_IMAGE))
    xyxy = torch.cat([0.6 * corners, 0.6 * corners + 0.3 * sides + 6], -1)
    targets = Boxes(xyxy, classes, torch.ones(classes.shape)).to(device)

    def create_step_timer(network: nn.Module, loss: Callable[[], Tensor]) -> Callable[[], float]:
        network.to(device, memory_format=torch.channels_last).train()

        def time_step() -> float:
            network.zero_grad()
            start = time.perf_counter()
            with autocast(device):
                total = loss()
            total.backward()
            if device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter() - start

        for _ in range(2):
            time_step()
        return time_step

    detector = build_detector(model, CLASS_NAMES, pretrained=False)
    parameters = sum(weight.numel() for weight in detector.parameters())
    time_yolonsa_step = create_step_timer(detector, lambda: sum(detector.losses(detector(images), targets).values()))
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_bytes = torch.cuda.max_memory_allocated() if device.type == "cuda" else resident_bytes
    time_library_step = create_step_timer(*build_library_step(detector, images, targets))
    # Interleaved, so that a change in system load affects both implementations.
    step_seconds, library_seconds = map(
        statistics.median, zip(*[(time_yolonsa_step(), time_library_step()) for _ in range(options.steps)], strict=True)
    )
    timings = f"{1e3 * step_seconds:.0f} | {1e3 * library_seconds:.0f} | {step_seconds / library_seconds:.2f}"
    return f"| `{model}` | {parameters / 1e6:.1f} | {timings} | {peak_bytes / 2**30:.2f} |"


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["yolo11n.yaml", "yolo-mnv3s", *zoo.NAMES])
    parser.add_argument("--device")
    parser.add_argument("--size", nargs=2, type=int, default=[384, 224], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    print("| model | parameters (M) | step (ms) | library's step (ms) | ratio | peak memory (GiB) |")
    print("|---|---|---|---|---|---|")
    # One process per model isolates its peak memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in options.models:
            print(pool.submit(measure_model, model, options).result(), flush=True)


if __name__ == "__main__":
    main()
