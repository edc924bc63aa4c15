"""Entry point of a `cluster=local` worker process."""

import pickle
import sys
from pathlib import Path

from yolonsa.files import write_atomically
from yolonsa.interrupts import follow_parent_process


def run_job(request_path: Path, result_path: Path) -> None:
    """Call the function pickled in `request_path` with its job, and pickle its return value to `result_path`."""
    run_trial, job = pickle.loads(request_path.read_bytes())
    result = pickle.dumps(run_trial(*job))
    with write_atomically(result_path) as partial_path:
        partial_path.write_bytes(result)


if __name__ == "__main__":
    with follow_parent_process():
        run_job(*map(Path, sys.argv[1:]))
