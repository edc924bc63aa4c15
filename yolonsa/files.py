"""Built-in configuration files, YAML loading, output directories and atomic writes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any, Literal

import yaml
from platformdirs import user_cache_path

from yolonsa.errors import YolonsaError, build_unknown_name_error

ConfigKind = Literal["data", "scheme", "model", "sweep"]


def list_builtin_configs(kind: ConfigKind) -> dict[str, Path]:
    """Return the paths of the package's YAML files of `kind`, by file stem."""
    directory = files("yolonsa.data") if kind == "data" else files("yolonsa.cfg") / f"{kind}s"
    return {path.stem: path for path in sorted(Path(str(directory)).glob("*.yaml"))}


def find_config_file(kind: ConfigKind, name: str | Path) -> Path:
    """Resolve `name` as a path if that file exists, else as the name of a built-in file of `kind`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if len(path.parts) > 1:
        sibling_files = [str(file) for file in path.parent.glob("*.y*ml")]
        raise build_unknown_name_error(f"{kind} file", str(path), sibling_files or list_builtin_configs(kind))
    builtin_paths = list_builtin_configs(kind)
    stem = path.name.lower().removesuffix(".yaml")
    if stem not in builtin_paths:
        raise build_unknown_name_error(f"{kind} file" if kind == "data" else kind, stem, builtin_paths)
    return builtin_paths[stem]


def read_yaml(path: Path) -> dict[str, Any]:
    """Load a YAML mapping with the safe loader, and raise `YolonsaError` for any other content."""
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise YolonsaError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise YolonsaError(f"{path} must contain a YAML mapping ('key: value' lines).")
    return content


def get_cache_directory(name: str) -> Path:
    """Create and return subdirectory `name` of YOLONSA_CACHE, or of the platform's cache directory if that is unset."""
    directory = Path(os.environ.get("YOLONSA_CACHE") or user_cache_path("yolonsa")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def create_unique_directory(project: Path, name: str) -> Path:
    """Create PROJECT/NAME, or NAME2, NAME3 and so on. `mkdir` is atomic, so concurrent callers get distinct paths."""
    (project / name).parent.mkdir(parents=True, exist_ok=True)
    for index in count(1):
        directory = project / (name if index == 1 else f"{name}{index}")
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        break
    return directory


def check_output_outside_dataset(project: Path, images: Iterable[str]) -> None:
    """Raise `YolonsaError` if `project` is in a directory that contains one of `images`, following symlinks."""
    project = project.expanduser().resolve()
    for directory in {os.path.dirname(image) for image in images}:
        if project.is_relative_to(os.path.realpath(directory)):
            raise YolonsaError(
                f"Results would be written among the images in {directory}. Set project= to another directory."
            )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the context exits without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except RuntimeError as error:
        # After a failed write, torch.save raises RuntimeError while closing the archive, which masks the OSError.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
