"""CPU seconds of the deployment features, on a small and a ten times larger set of drawn images.

    python benchmarks/deployment.py runs/train/weights/best.pt --imgsz 256

"command" is a whole process. "Python" is a call in a process that has imported the libraries.
"""

import argparse
import logging
import shutil
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from inference import write_dataset
from inputs import measure_call, measure_process

import yolonsa


def main() -> None:
    """Parse the command line and run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--imgsz", type=int, default=256)
    parser.add_argument("--images", type=int, default=10, help="number of images in the small set")
    arguments = parser.parse_args()
    logging.getLogger("yolonsa").setLevel(logging.ERROR)
    predictor = yolonsa.Predictor(arguments.weights, imgsz=arguments.imgsz)
    conf = f"{predictor.names[0]}:0.4,0.3"
    print("| task | images | command | its peak MiB | Python |\n|---|---|---|---|---|")
    for image_count in (arguments.images, 10 * arguments.images):
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            data = write_dataset(directory / "data", "small", image_count, predictor.names)
            common_keys = {"model": shutil.copy(arguments.weights, directory / "best.pt"), "imgsz": arguments.imgsz}
            cases = {
                "val": {"data": data / "data.yaml", "conf": conf},
                "predict": {"source": data / "images/*.jpg", "conf": conf, "save": False, "project": directory},
                "export": {"data": data / "data.yaml", "nms": True, "quantize": 16},
            }
            for verb, verb_keys in cases.items():
                keys = common_keys | verb_keys
                command = ["-m", "yolonsa", verb, *(f"{key}={value}" for key, value in keys.items())]
                columns = measure_process(command, directory), measure_call(verb, keys, directory)
                print(f"| {verb} | {image_count} | {' | '.join(columns)} |", flush=True)
            arrays = [cv2.imread(str(path)) for path in data.glob("images/*")]
            start_time = time.process_time()
            for array in arrays:
                predictor(array, conf=conf)
            print(f"| Predictor, one array a call | {image_count} | | | {time.process_time() - start_time:.2f} |")


if __name__ == "__main__":
    main()
