"""The format-independent result of reading a dataset."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Record:
    """One image and its labels.

    Attributes:
        image: Absolute path.
        boxes: (N, 4) left, top, right and bottom, as fractions of the upright image.
        classes: (N,) indices into the class names, or IGNORE for a region that is neither object nor background.
        labelled: Whether the boxes are ground truth. A labelled image without boxes is background.
        scores: (N,) confidences of predicted boxes; None for ground truth.
        annotated: (C,) whether the image's dataset annotates each class; None if it annotates all. An object of
            another class may be present without a box.
        region_classes: (N,) the class that each ignore region covers, such as a crowd of people. IGNORE for a region
            that covers every class, and for objects. None if no region has a class.
        weight: How often the image is drawn, relative to the others of its stream.
    """

    image: str
    boxes: NDArray[np.float32]
    classes: NDArray[np.int16]
    labelled: bool = True
    scores: NDArray[np.float32] | None = None
    annotated: NDArray[np.bool_] | None = None
    region_classes: NDArray[np.int16] | None = None
    weight: float = 1.0

    @classmethod
    def create_unlabelled(cls, image: str) -> Record:
        """Return a record without boxes that is not background."""
        return cls(image, _NO_BOXES, _NO_CLASSES, labelled=False)

    @classmethod
    def create_without_predictions(cls, image: str) -> Record:
        """Return a record of predicted boxes that has none."""
        return cls(image, _NO_BOXES, _NO_CLASSES, labelled=False, scores=np.zeros(0, np.float32))

    def filter_by_mask(self, mask: NDArray[np.bool_]) -> Record:
        """Return a copy with only the boxes for which the (N,) `mask` is true."""
        columns = {name: getattr(self, name) for name in ("boxes", "classes", "scores", "region_classes")}
        return replace(self, **{name: column[mask] for name, column in columns.items() if column is not None})


_NO_BOXES = np.zeros((0, 4), np.float32)
_NO_CLASSES = np.zeros(0, np.int16)


@dataclass
class Split:
    """The records of one split in a stable order, and counts of corrections and omissions by reason."""

    records: list[Record] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)

    @property
    def labelled(self) -> list[Record]:
        """The records that have labels."""
        return [record for record in self.records if record.labelled]

    def format_notes(self, domain_title: str, name: str) -> list[str]:
        """Return one line per reason, prefixed with `domain_title` and the split's `name`."""
        return [f"{domain_title.capitalize()} {name}: {count:,} {reason}." for reason, count in self.notes.items()]
