"""The image scales at which a detector labels the photos. Their objects may have another size than the source's."""

from functools import cache
from statistics import fmean

import numpy as np

from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.engine.labellers.models import LabellingModel
from yolonsa.schemes import Stage

SCALE_STEP = 1.5  # upscaling by it also raises a detector's recall on small objects
MAX_EXPONENT = 3
MAX_SIDE = 2048  # pixels of an image that the search enlarges, which bound its memory
SEARCH_IMAGE_COUNT = 24
MIN_GAIN = 0.02


def select_label_scales(model: LabellingModel, records: list[Record], stage: Stage) -> tuple[float, float]:
    """Return two consecutive powers of `SCALE_STEP`, ascending, at which `model` is most confident about `records`.

    Confidence is the mean of each image's highest score, since a sum of scores grows with the number of pixels. The
    search climbs from the scales 1 and `SCALE_STEP`. There is none if the stage's `scale` is bound.
    """
    if "scale" in stage.bound_keys:
        return 1.0, stage.limit_zoom(SCALE_STEP)
    records, exponent = sample_evenly(records, SEARCH_IMAGE_COUNT), 0

    @cache
    def measure_confidence(exponent: int) -> float:
        predictions = model.predict_records(records, SCALE_STEP**exponent)
        return fmean(np.asarray(record.scores).max(initial=0) for record in predictions)

    def is_better(candidate: int, current: int) -> bool:
        is_allowed = abs(candidate) <= MAX_EXPONENT and model.imgsz * SCALE_STEP**candidate <= MAX_SIDE
        return is_allowed and measure_confidence(candidate) > measure_confidence(current) + MIN_GAIN

    while is_better(exponent - 1, exponent + 1):
        exponent -= 1
    while is_better(exponent + 2, exponent):
        exponent += 1
    return SCALE_STEP**exponent, SCALE_STEP ** (exponent + 1)
