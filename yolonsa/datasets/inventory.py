"""One cached listing of a dataset's directories, which every reader and the accounting share."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from yolonsa.datasets.io.images import IMAGE_SUFFIXES
from yolonsa.datasets.io.text import read_head

_SYSTEM_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini", "__pycache__", "node_modules")
# A directory with one of these files is the output of a verb or a Python environment, and never holds data.
_OUTPUT_SIGNATURES = {
    "config.yaml": re.compile(r"^stage_keys:", re.MULTILINE),
    "report.html": re.compile(r"default-src 'none'; img-src data:; style-src 'unsafe-inline'"),
    "detections.jsonl": re.compile(r'\A(\Z|\{\s*"file")'),
    "data.yaml": re.compile(r"\A# Model-labelled by yolonsa"),
    "pyvenv.cfg": re.compile(r"^home\b", re.MULTILINE),
}


def normalise_case(name: str) -> str:
    """Return the key by which file names match, independent of case and Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def normalise_stem(path: str) -> str:
    """Return the `normalise_case` key of the file name without its extension."""
    return normalise_case(path.rpartition(os.sep)[2].rpartition(".")[0])


class Listing(NamedTuple):
    """The sorted absolute paths directly in one directory, without hidden and system files."""

    files: list[str]
    subdirectories: list[str]


class Inventory:
    """Lists each directory at most once.

    Attributes:
        excluded_directories: Subdirectories that belong to another domain, which `walk` does not enter.
        skipped_directories: Why `walk` did not enter a subdirectory, by path.
    """

    def __init__(self, excluded_directories: Iterable[str] = ()) -> None:
        self.excluded_directories = set(excluded_directories)
        self.skipped_directories: dict[str, str] = {}
        self._listings: dict[str, Listing] = {}
        self._extensions: dict[str, set[str]] = {}
        self._trees: dict[str, list[str]] = {}
        self._unreadable: dict[str, str] = {}

    def list_directory(self, directory: str) -> Listing:
        """Return the listing of the absolute `directory`, which is empty if it does not exist."""
        if directory not in self._listings:
            listing = self._listings[directory] = Listing([], [])
            try:
                with os.scandir(directory) as entries:
                    for entry in entries:
                        if entry.name[0] != "." and entry.name not in _SYSTEM_NAMES:
                            (listing.subdirectories if entry.is_dir() else listing.files).append(entry.path)
            except (OSError, ValueError) as error:
                self._unreadable[directory] = f"it cannot be listed ({getattr(error, 'strerror', error)})"
            listing.files.sort()
            listing.subdirectories.sort()
        return self._listings[directory]

    def list_directory_files(self, directory: str, suffixes: tuple[str, ...]) -> list[str]:
        """Return the files directly in `directory` whose lower-case names end in one of `suffixes`."""
        files = self.list_directory(directory).files
        if directory not in self._extensions:
            self._extensions[directory] = {name.lower() for name in {file.rpartition(".")[2] for file in files}}
        if "" in suffixes:
            return list(files)
        if self._extensions[directory].isdisjoint(suffix.rpartition(".")[2] for suffix in suffixes):
            return []
        return [file for file in files if file.lower().endswith(suffixes)]

    def walk(self, root: str | Path) -> list[str]:
        """Return `root` and the directories under it, without outputs of earlier runs. Follows each link once."""
        root = os.path.abspath(root)
        if root not in self._trees:
            directories, pending, visited = [], [root], set()
            while pending:
                directory = pending.pop()
                if (real_path := os.path.realpath(directory)) in visited or directory in self.excluded_directories:
                    continue
                visited.add(real_path)
                if directory != root and (reason := self._find_skip_reason(directory)):
                    self.skipped_directories[directory] = reason
                    continue
                directories.append(directory)
                pending += reversed(self.list_directory(directory).subdirectories)
            self._trees[root] = directories
        return self._trees[root]

    def list_files(self, root: str | Path, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        """Return the sorted files under `root` whose lower-case names end in one of `suffixes`."""
        return sorted(file for directory in self.walk(root) for file in self.list_directory_files(directory, suffixes))

    def list_images(self, root: str | Path) -> list[str]:
        """Return the sorted images under `root`."""
        return self.list_files(root, IMAGE_SUFFIXES)

    def _find_skip_reason(self, directory: str) -> str | None:
        for file in self.list_directory_files(directory, tuple(_OUTPUT_SIGNATURES)):
            if (signature := _OUTPUT_SIGNATURES.get(os.path.basename(file))) and signature.search(read_head(file)):
                return "it is the output of an earlier command"
        return self._unreadable.get(directory)
