"""KITTI's object labels, as the benchmark and Replicator's KittiWriter store them."""

import os
from pathlib import Path

from yolonsa.datasets.io.text import read_head, read_lines
from yolonsa.datasets.readers.base import Annotation, Label, LabelStatus, Reader, ReadLog, create_row, is_mostly_hidden

WRITER_LABEL_DIRECTORY = "object_detection"
_WRITER_FULLY_OCCLUDED = 2  # in the benchmark, this level means "largely occluded" and the object is scored


class KittiReader(Reader):
    """An entry is a directory such as `training`, or a list of frame numbers."""

    IGNORED = ("dontcare",)

    def list_images(self, entry: str) -> list[str]:
        """Return the left colour images of `entry`, without KittiWriter's masks and depth maps."""
        path, name = self.resolve_path(entry, f"ImageSets/{entry}.txt"), self.config.images or "image_2"
        if not path.is_dir():
            return self.read_image_list(path, [f"training/{name}"], [name])
        if (path / name).is_dir():
            return self.list_directory_images(path / name)
        cameras = [Path(item).parent for item in self.inventory.walk(path) if Path(item).name == WRITER_LABEL_DIRECTORY]
        directories = [camera / "rgb" for camera in cameras] or [path]
        return [image for directory in directories for image in self.list_directory_images(directory)]

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Match text files by name."""
        return self.match_label_files(images, ".txt")

    def get_status(self, label: Label) -> LabelStatus:
        """Detect empty files, unless a renderer wrote them."""
        is_empty = not _is_rendered(label) and not read_head(label.file).strip()
        return LabelStatus.EMPTY if is_empty else LabelStatus.COMPLETE

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Parse the class and the 2D box of each row."""
        is_rendered, rows = _is_rendered(label), []
        for number, line in read_lines(label.file):
            name, *values = line.split()
            try:
                _, occlusion, _, left, top, right, bottom, *_ = map(float, values)
                is_hidden = is_rendered and occlusion == _WRITER_FULLY_OCCLUDED and is_mostly_hidden(0, log)
                rows.append(create_row(name, (left, top, right, bottom), is_hidden))
            except ValueError:
                log.report(
                    f"{label.file}:{number}: a KITTI row is a one-word class, then numbers, the box in columns 5 to 8."
                )
        return Annotation(rows)


def _is_rendered(label: Label) -> bool:
    return os.path.dirname(label.file).endswith(WRITER_LABEL_DIRECTORY)
