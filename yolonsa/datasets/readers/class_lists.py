"""Finds the class list that the ids of each YOLO label directory refer to."""

import os
from functools import cache, cached_property
from pathlib import Path

from yolonsa.class_names import normalise_name
from yolonsa.datasets.domain_config import DomainConfig
from yolonsa.datasets.io.text import read_text
from yolonsa.datasets.labels.recognition import recognise_format
from yolonsa.datasets.layout import find_dataset_directory, is_inside, iterate_ancestors
from yolonsa.datasets.readers.base import Reader
from yolonsa.errors import YolonsaError
from yolonsa.files import read_yaml

ClassNames = tuple[str, ...]
_LIST_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_FALLBACK_SUFFIXES = ("labels.txt", ".names")  # these may belong to another dataset, so any other list wins
_DATA_FILES = ("data.yaml", "dataset.yaml")


def read_configured_names(reader: Reader) -> ClassNames | None:
    """Return the domain's `names`, reading the file that it names if it is a path."""
    if isinstance(names := reader.config.names, str):
        return read_class_list(str(reader.claim_file(reader.resolve_path(names))), reader.default_names)
    return tuple(names) if names else None


def read_class_list(file: str, expected_names: list[str]) -> ClassNames:
    """Return the classes in a YAML file's `names`, or in a text file with one per line."""
    if file.lower().endswith((".yaml", ".yml")):
        names = tuple(DomainConfig(names=read_yaml(Path(file)).get("names")).names or ())
    else:
        names = tuple(filter(None, map(str.strip, read_text(file).splitlines())))
    if not names:
        raise YolonsaError(f"{file} lists no classes. It should have one per line.")
    for name in names:
        if name.startswith("# ") and normalise_name(name) not in map(normalise_name, expected_names):
            raise YolonsaError(f"{file}: '{name}' may be a class or a comment, which shifts the ids. Remove comments.")
    return names


class ClassListResolver:
    """Resolves conflicts between the data file's `names` and the class lists in a dataset."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._root = str(reader.root)
        self._names: dict[tuple[str, str], ClassNames] = {}
        self._list_class_files = cache(self._find_class_files)

    def get_names(self, label_directory: str, image_directory: str) -> ClassNames:
        """Return the classes, in id order, of the labels in `label_directory` for the images in `image_directory`."""
        if (key := (label_directory, image_directory)) not in self._names:
            self._names[key] = self._resolve(*key)
        return self._names[key]

    @cached_property
    def _configured_names(self) -> ClassNames | None:
        return read_configured_names(self._reader)

    def _resolve(self, label_directory: str, image_directory: str) -> ClassNames:
        configured = self._configured_names
        outermost = find_dataset_directory(self._root, self._root)
        if not is_inside(label_directory, outermost):
            outermost = find_dataset_directory(label_directory, self._root)
        directories = [path for path in iterate_ancestors(label_directory) if is_inside(path, outermost)]
        directories.insert(1, image_directory)
        files = next(filter(None, map(self._list_class_files, directories)), None) or self._sibling_files
        if not files:
            if not configured:
                self._reader.notes.add(f"{self._root} has no classes.txt, so its class ids are taken to follow names.")
            return configured or tuple(self._reader.default_names)
        lists = {file: read_class_list(self._reader.claim_file(file), self._reader.default_names) for file in files}
        file, names = max(lists.items(), key=lambda item: len(item[1]))
        for other_file, other_names in lists.items():
            if _normalise(other_names) != _normalise(names[: len(other_names)]):
                raise YolonsaError(
                    f"{file} and {other_file} list different classes, and either may apply to the labels in "
                    f"{label_directory}. Keep one classes.txt beside those labels."
                )
        if not configured:
            return names
        if _is_renaming(configured, names):
            return configured + names[len(configured) :]
        if os.path.dirname(file) != label_directory or set(_normalise(names)).isdisjoint(_normalise(configured)):
            raise YolonsaError(
                f"{file} lists {', '.join(names[:12])}, but the data file's names are {', '.join(configured[:12])}. "
                f"Make them agree, so that the ids in {label_directory} have one meaning."
            )
        self._reader.notes.add(f"The class ids in {label_directory} follow {file}, which differs from names.")
        return names

    def _find_class_files(self, directory: str) -> list[str]:
        suffixes = (*_LIST_FILES, *_FALLBACK_SUFFIXES, *_DATA_FILES)
        files = self._reader.inventory.list_directory_files(directory, suffixes)
        names = {file: os.path.basename(file).lower() for file in files}
        lists = [file for file, name in names.items() if name in _LIST_FILES and recognise_format(file) != "yolo"]
        if lists or self._configured_names:
            return lists
        lists = [file for file, name in names.items() if name in _DATA_FILES and self._is_export_class_list(file)]
        fallbacks = (file for file, name in names.items() if name == "labels.txt" or name.endswith(".names"))
        return lists or [file for file in fallbacks if recognise_format(file) is None]

    def _is_export_class_list(self, file: str) -> bool:
        """Return whether `file` is an Ultralytics data file whose names no other data file replaces as a whole."""
        keys = read_yaml(Path(file))
        if not keys.get("names") or keys.keys().isdisjoint({"train", "val"}):
            return False
        expected = _normalise((*self._reader.default_names, *(self._reader.config.classes or ())))
        return self._reader.config.format == "auto" or not set(_normalise(read_class_list(file, []))).isdisjoint(
            expected
        )

    @cached_property
    def _sibling_files(self) -> list[str]:
        """The lists of the domain's other directories, which tools write only where labelling began."""
        inventory, roots = self._reader.inventory, self._reader.entry_directories
        directories = {directory for root in roots for directory in inventory.walk(root)}
        candidates = (self._reader.matcher.list_label_directories(directory) for directory in directories)
        paths = sorted({candidate.path for group in candidates for candidate in group})
        return [file for path in paths if is_inside(path, self._root) for file in self._list_class_files(path)]


def _normalise(names: ClassNames) -> list[str]:
    return list(map(normalise_name, names))


def _is_renaming(configured: ClassNames, listed: ClassNames) -> bool:
    """Return whether both lists give each id the same meaning, perhaps under another name."""
    first, second = _normalise(configured), _normalise(listed)
    shared = set(first) & set(second)
    return all(first.index(name) == second.index(name) for name in shared) and (
        bool(shared) or len(first) == len(second)
    )
