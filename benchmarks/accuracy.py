"""The accuracy of `auto` from COCO weights, beside the initial model and equal-budget controls. Prints Markdown.

python benchmarks/accuracy.py DATA WEIGHTS OUT
python benchmarks/accuracy.py DATA WEIGHTS OUT --rows cars-0 drone-0 --columns auto source --seeds 0

DATA holds cars.yaml, drone.yaml, cards.yaml, and the ppe.yaml that pairs.py writes. Each run has one thread and an
empty cache. Results are kept in OUT, so a repeated command runs only what is missing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

COLUMNS = ["ultralytics", "source", "auto", "oracle"]
# The settings of auto's detector stages, for the controls.
BACKBONE_KEYS = {"optimizer": "auto", "backbone_lr": 0.5, "freeze_stem": True}
TRAINED_KEYS = BACKBONE_KEYS | {"freeze_bn": True, "crop": "auto"}
FINETUNE_KEYS = TRAINED_KEYS | {"optimizer": "Muon", "focus": 0.8, "fliplr": 0}
KNOWN_CLASS_KEYS = TRAINED_KEYS | {"optimizer": "AdamW", "scale": 0.3}


@dataclass(frozen=True)
class Row:
    """One pair of domains and a number of real labels. `model` replaces the COCO weights."""

    pair: str
    shots: int
    control_keys: dict[str, Any]
    imgsz: int = 384
    hours: float = 0.25
    model: str | None = None


ROWS = {
    "cars-0": Row("cars", 0, KNOWN_CLASS_KEYS),
    "cars-50": Row("cars", 50, KNOWN_CLASS_KEYS),
    "drone-0": Row("drone", 0, FINETUNE_KEYS),
    "drone-10": Row("drone", 10, FINETUNE_KEYS),
    "cards-0": Row("cards", 0, FINETUNE_KEYS, imgsz=416),
    "ppe-50": Row("ppe", 50, FINETUNE_KEYS),
    "cars-mnv3s-0": Row("cars", 0, BACKBONE_KEYS, hours=0.32, model="yolo-mnv3s"),
}


def get_run_name(row_name: str, column: str, seed: int) -> str:
    """Return a run's name. `source` and `oracle` do not depend on `shots`, so rows share them."""
    return f"{row_name.rpartition('-')[0] if column in ('source', 'oracle') else row_name}-{column}-{seed}"


def run_command(arguments: list[str]) -> str:
    """Run Python with one thread and an empty cache, and return its output."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "YOLONSA_CACHE": cache_directory}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


def measure_run(row: Row, column: str, seed: int, name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Train one cell of the table, and return the target AP50 of its trained weights and its duration."""
    keys: dict[str, Any] = {"data": options.data / f"{row.pair}.yaml", "model": row.model or options.weights}
    keys |= {"imgsz": row.imgsz, "seed": seed, "device": options.device}
    hours = options.time or row.hours
    if column == "ultralytics":
        flags = ["--threads", "1", "--stream", "labelled" if row.shots else "source"]
        arguments = [f"{key}={value}" for key, value in (keys | {"shots": row.shots}).items()]
        script = str(Path(__file__).with_name("ultralytics_baseline.py"))
        return json.loads(
            run_command([script, *arguments, *flags, "--set", f"time={hours}", "cache=ram"]).splitlines()[-1]
        )
    run_directory = options.output / name
    keys |= {"scheme": column, "time": hours, "project": options.output, "name": name}
    keys |= {"shots": row.shots} if column == "auto" else row.control_keys
    keys = {"resume": run_directory} if (run_directory / "config.yaml").exists() else keys
    output = run_command(["-m", "yolonsa", "train", *(f"{key}={value}" for key, value in keys.items())])
    (run_directory / "output.txt").write_text(output, encoding="utf-8")
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    first, last = metrics["stages"][0], metrics["stages"][-1]
    start = first["target"]["ap50"] if first["name"] == "start" and first["target"] else None
    return {"ap50": last["target"]["ap50"], "seconds": metrics["seconds"], "start": start}


def format_row(row_name: str, options: argparse.Namespace) -> str:
    """Return the table's line for the stored results: the mean over the seeds, then each seed."""
    cells, start = [], "-"
    for column in COLUMNS:
        paths = (options.output / f"{get_run_name(row_name, column, seed)}.json" for seed in options.seeds)
        results = [json.loads(path.read_bytes()) for path in paths if path.exists()]
        scores = [result["ap50"] for result in results]
        each_seed = f" ({', '.join(f'{score:.1f}' for score in scores)})" if len(scores) > 1 else ""
        cells.append(f"{fmean(scores):.1f}{each_seed}" if scores else "not run")
        start = next((f"{result['start']:.1f}" for result in results if result.get("start") is not None), start)
    return f"| {row_name.rpartition('-')[0]} | {ROWS[row_name].shots} | {start} | {' | '.join(cells)} |"


def main() -> None:
    """Run the missing cells, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "weights", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--columns", nargs="*", choices=COLUMNS, default=COLUMNS, help="none prints what is stored")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--time", type=float, help="hours for each run; use another OUT for each value")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for seed in options.seeds:
        for row_name in options.rows:
            for column in options.columns:
                name = get_run_name(row_name, column, seed)
                if not (path := options.output / f"{name}.json").exists():
                    path.write_text(json.dumps(measure_run(ROWS[row_name], column, seed, name, options)))
    print("| pair | real labels | start | Ultralytics | `source` | `auto` | `oracle` |\n" + "|---" * 7 + "|")
    for row_name in options.rows:
        print(format_row(row_name, options))


if __name__ == "__main__":
    main()
