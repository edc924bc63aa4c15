"""The README's picture: the first val scenes of a finished run, after its first stage and after its last.

python benchmarks/picture.py runs/train
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from yolonsa.config.field_types import DEFAULT_CONF
from yolonsa.datasets.io.images import read_image
from yolonsa.engine.inference.predictor import scale_image
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.drawing import draw_boxes

IMAGE_SIZE = 480


def plot_before_and_after(run: TrainResult, scene_indices: list[int]) -> Figure:
    """Plot the first and last stage's detections on the target val images at `scene_indices`."""
    first, *_, last = (stage for stage in run.stages if stage.target)
    figure = Figure(figsize=(IMAGE_SIZE / 100 * len(scene_indices), 7), dpi=100, layout="constrained")
    kind = "drawn scenes, not photos" if run.drawn else "photos"
    for subfigure, title, stage in zip(figure.subfigures(2), ("Before", "After"), (first, last), strict=True):
        evaluation, score = Evaluation.load(run.folder / "evaluations" / f"{stage.name}.npz"), stage.target
        caption = (
            f"{title} adaptation ({run.scheme}, stage {stage.name}): AP50 {score.ap50:.1f} on {score.images} {kind}"
        )
        subfigure.suptitle(caption, x=0.005, ha="left", size=16)
        for axes, scene_index in zip(
            subfigure.subplots(1, len(scene_indices), squeeze=False)[0], scene_indices, strict=True
        ):
            image, detections = (
                read_image(evaluation.records[scene_index].image, IMAGE_SIZE),
                evaluation.detections[scene_index],
            )
            image, detections = (
                scale_image(image, IMAGE_SIZE / max(image.shape)),
                detections.filter_by_mask(detections.scores >= DEFAULT_CONF),
            )
            axes.imshow(
                draw_boxes(image, detections.boxes * np.tile(image.shape[1::-1], 2), detections.classes, run.names)
            )
            axes.set_axis_off()
    return figure


def main() -> None:
    """Parse the command line and save the figure."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "result.jpg")
    parser.add_argument("--scenes", type=int, nargs="+", default=[0, 1, 2], help="indices of val images")
    options = parser.parse_args()
    plot_before_and_after(TrainResult.load(options.run), options.scenes).savefig(
        options.out, pil_kwargs={"quality": 85}
    )


if __name__ == "__main__":
    main()
