"""The stored state of a stage, and the version of the algorithm that produces it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from yolonsa.files import write_atomically, write_text

# Part of every stage key and feature cache key. Increment it in any release that changes what given settings compute:
# a loss, an augmentation, the optimiser, a model's construction, the default of a stage key, or a checkpoint's layout.
ALGORITHM_VERSION = 4
UNVERSIONED_ALGORITHM = 1  # the version of a stored run or sweep that records none


@dataclass(frozen=True)
class StageDirectory:
    """The directory of one stage. `finished.json` is written last, and marks the stage as complete."""

    path: Path

    def lock(self, name: str = "training") -> FileLock:
        """Return the unacquired lock `name`, which is shared between processes."""
        self.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.path / f"{name}.lock")

    def save_state(self, name: str, state: dict[str, Any]) -> None:
        """Write NAME.pt atomically."""
        with write_atomically(self.path / f"{name}.pt") as partial_path, partial_path.open("wb") as file:
            torch.serialization.save(state, file)

    def load_state(self, name: str) -> dict[str, Any] | None:
        """Load NAME.pt onto the CPU, or return None if it does not exist."""
        path = self.path / f"{name}.pt"
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None

    def write_json(self, name: str, values: dict[str, Any]) -> None:
        """Write NAME.json atomically."""
        write_text(self.path / f"{name}.json", json.dumps(values))

    def read_json(self, name: str) -> dict[str, Any] | None:
        """Read NAME.json, or return None if it does not exist."""
        path = self.path / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_if_absent(self, name: str, values: dict[str, Any]) -> dict[str, Any]:
        """Write NAME.json unless it exists, and return the values that it then holds."""
        with self.lock(name):
            if (stored_values := self.read_json(name)) is not None:
                return stored_values
            self.write_json(name, values)
        return values

    def delete_checkpoint(self) -> None:
        """Delete the training checkpoint and any partially written file."""
        for path in [self.path / "progress.pt", *self.path.glob(".*.partial")]:
            path.unlink(missing_ok=True)
