"""The images that set an export's input shape, calibrate it and evaluate it."""

from dataclasses import dataclass, field

from yolonsa.config import ExportConfig
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.io.images import read_image_size
from yolonsa.datasets.loading.batches import compute_typical_shape
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.image_validation import ImageValidator
from yolonsa.datasets.splits.ordering import shuffle_by_hash
from yolonsa.datasets.splits.selection import select_splits
from yolonsa.errors import YolonsaError

MAX_SAMPLE_SIZE = 300


@dataclass(frozen=True)
class SampleData:
    """Images from `data=` and `target=`. Without those keys, all lists are empty.

    Attributes:
        calibration_images: A sample of the target's train images, for INT8.
        deployment_images: A sample of the target's images, or of the source's if there is no target.
        val_records: The labelled val split of `val_domain`.
        val_domain: "target" if it has labelled val images, or else "source" if that has.
        has_target: Whether the data has a target domain.
        drawn: Whether the data file sets `drawn: true`.
    """

    calibration_images: list[str] = field(default_factory=list)
    deployment_images: list[str] = field(default_factory=list)
    val_records: list[Record] = field(default_factory=list)
    val_domain: str | None = None
    has_target: bool = False
    drawn: bool = False


def load_sample_data(config: ExportConfig, names: list[str], calibrates: bool) -> SampleData:
    """Sample the datasets of `config`, with labels mapped to the class `names`."""
    samples = SampleData()
    if config.data or config.target:
        data = load_data(config.data, config.target, config.root, names)
        splits = select_splits(data, {"unlabelled"} if calibrates else set(), shots=0)
        train_images = [record.image for record in splits.streams.get("unlabelled", [])]
        val_domain = next((name for name in ("target", "source") if splits.val[name]), None)
        domain = data.target or data.source
        deployment_images = domain.list_images("train") + domain.list_images("val") if domain else []
        samples = SampleData(
            calibration_images=shuffle_by_hash(train_images, 0)[:MAX_SAMPLE_SIZE],
            deployment_images=shuffle_by_hash(deployment_images, 0)[:MAX_SAMPLE_SIZE],
            val_records=splits.val[val_domain] if val_domain else [],
            val_domain=val_domain,
            has_target=data.target is not None,
            drawn=data.drawn,
        )
    if calibrates and not samples.calibration_images:
        raise YolonsaError(
            "INT8 requires the target's train images for calibration. Pass target=, or data= with a target."
        )
    return samples


def compute_input_shape(paths: list[str], imgsz: int, stride: int) -> tuple[int, int]:
    """Return the smallest height and width that fit 90% of the images, or a square if `paths` is empty.

    A smaller shape reduces padding, which costs both time and accuracy. Each side is a multiple of `stride`.
    """
    sizes = [read_image_size(path) for path in ImageValidator().filter_train_images(paths)] or [(1, 1)]
    height, width = map(round, compute_typical_shape(sizes, imgsz))
    return max(height + -height % stride, 2 * stride), max(width + -width % stride, 2 * stride)
