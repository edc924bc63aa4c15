"""The gradient of each of NSA's consistency terms, relative to that of the detection loss. Prints Markdown.

python benchmarks/gradient_share.py data=cars.yaml imgsz=128 batch=4 --models yolo11n fcos-r50-fpn --steps 150

Each model first trains for --steps on the source. The norms are those of the backbone's gradient in stage s2, as
medians over a few batches.
"""

import argparse
import statistics
from collections import defaultdict
from contextlib import closing

import torch
from training import print_header, print_row

from yolonsa.config import parse_train_config
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.acceleration.devices import select_device
from yolonsa.engine.pipeline.run_context import RunContext, RunInputs
from yolonsa.engine.training.distributed import DistributedContext
from yolonsa.engine.training.trainer import StageTrainer
from yolonsa.schemes import load_scheme

TERMS = ["external", "internal", "insd"]
MEASURED_STEPS = 6


def create_trainer(
    keys: dict[str, str], index: int, steps: int, model: Detector | None, cache: ImageCache
) -> StageTrainer:
    """Return the trainer of stage `index`, which starts from `model`, or else from the initial weights."""
    config = parse_train_config(keys)
    inputs = RunInputs.load(config, load_scheme(config))
    context, stage = RunContext(inputs, select_device(config.device), DistributedContext(), cache), inputs.stages[index]
    loader = context.build_loader(stage, config.seed)
    return StageTrainer(model or inputs.initial_model, stage, steps, loader, context.trainer_options)


def measure_shares(trainer: StageTrainer) -> list[float]:
    """Return the median relative gradient norm of each of `TERMS`. The student equals the teacher, and stays fixed."""
    backbone = torch.nn.ModuleList(trainer.model.parts()["backbone"])
    parameters, shares = (
        [parameter for parameter in backbone.parameters() if parameter.requires_grad],
        defaultdict(list),
    )

    def compute_norm(loss: torch.Tensor) -> float:
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        return float(torch.nn.utils.get_total_norm(gradients))

    for batch in trainer.loader.iterate_batches(0, MEASURED_STEPS):
        scalars = trainer.criterion(batch.to(trainer.device))
        terms = {term: scalars.pop(f"loss/{term}") for term in TERMS}
        detection_norm = compute_norm(torch.stack(list(scalars.values())).sum())
        for term, loss in terms.items():
            shares[term].append(compute_norm(loss) / detection_norm)
    return [statistics.median(shares[term]) for term in TERMS]


def main() -> None:
    """Print one row for each model and scheme."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keys", nargs="+", help="yolonsa keys")
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    print_header("model", "scheme", "gain", *TERMS)
    with closing(ImageCache(4)) as cache:
        for model in options.models:
            keys = dict(argument.split("=", 1) for argument in options.keys) | {"model": model}
            trainer = create_trainer(keys | {"scheme": "nsa"}, 0, options.steps, None, cache)
            trainer.train()
            for scheme, weights in (("nsa", {"lid": "1", "insd": "0.2"}), ("nsa-paper", {})):
                torch.manual_seed(0)
                shares = measure_shares(
                    create_trainer(keys | {"scheme": scheme} | weights, 1, 1, trainer.ema.model.requires_grad_(), cache)
                )
                gain = trainer.model.consistency_gain if scheme == "nsa" else 1
                print_row(f"`{model}`", f"`{scheme}`", f"{gain:g}", *(f"{share:.2g}" for share in shares))


if __name__ == "__main__":
    main()
