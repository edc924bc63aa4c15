"""The entry point of each worker process of `device=0,1`."""

import json
import pickle
import sys
from pathlib import Path
from typing import Any

from yolonsa.config import parse_train_config
from yolonsa.engine.train import train
from yolonsa.engine.training.distributed import ERROR_FILE, EVENT_FILE
from yolonsa.errors import YolonsaError
from yolonsa.files import write_text
from yolonsa.interrupts import follow_parent_process
from yolonsa.terminal import log_to_console, package_logger


def main(request_json: str, shared_directory: str) -> int:
    """Train as one rank.

    Args:
        request_json: The arguments of `train`, and the parent's log level.
        shared_directory: Receives the events, and the message of a `YolonsaError`, for the parent.

    Returns:
        The exit code.
    """
    request = json.loads(request_json)
    package_logger.setLevel(request["log_level"])

    def send_event(method_name: str, event: Any) -> None:
        with Path(shared_directory, EVENT_FILE).open("ab") as event_file:
            event_file.write(pickle.dumps((method_name, event)))

    try:
        with follow_parent_process(), log_to_console():
            train(
                parse_train_config(request["keys"]),
                Path(request["run_directory"]),
                request["stage_cache_directory"] and Path(request["stage_cache_directory"]),
                request["start_time"],
                send_event,
            )
    except YolonsaError as error:
        write_text(Path(shared_directory, ERROR_FILE), str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
