"""Pascal VOC: one XML file per image, in Annotations or beside the images."""

import re
from xml.etree import ElementTree

from yolonsa.datasets.io.text import read_bytes, read_head
from yolonsa.datasets.readers.base import (
    Annotation,
    BoxRow,
    Label,
    LabelStatus,
    Reader,
    ReadLog,
    create_row,
    enclose_rotated_box,
)
from yolonsa.errors import YolonsaError

_SIDES = ("xmin", "ymin", "xmax", "ymax")
_ROTATION_TAGS = ("robndbox", "rotated_bndbox", "angle", "bndbox/angle")
_EMPTY_DOCUMENT = re.compile(r"(?s)(?!.*<object).*(?:</annotation>|<annotation\s*/>)")


class VocReader(Reader):
    """An entry is the name of an image set, a list file or a directory."""

    CHECKS_UNUSED_ANNOTATIONS = True

    def list_images(self, entry: str) -> list[str]:
        """Return the images of `entry`, which are in JPEGImages unless `images:` says otherwise."""
        path = self.resolve_path(f"ImageSets/Main/{entry}.txt", f"ImageSets/{entry}.txt", entry)
        if not path.is_dir():
            return self.read_image_list(path, ["JPEGImages"], ["."], ["images"])
        image_directory = path / (self.config.images or "JPEGImages")
        return self.list_directory_images(image_directory if image_directory.is_dir() else path)

    def find_labels(self, entry: str, images: list[str]) -> list[tuple[str, Label]]:
        """Match XML files by name."""
        return self.match_label_files(images, ".xml")

    def get_status(self, label: Label) -> LabelStatus:
        """Detect complete documents without an object."""
        return LabelStatus.EMPTY if _EMPTY_DOCUMENT.match(read_head(label.file)) else LabelStatus.COMPLETE

    def read_annotation(self, image: str, label: Label, log: ReadLog) -> Annotation:
        """Parse the objects. A `difficult` one is an ignore region."""
        file = label.file
        try:
            root = ElementTree.fromstring(read_bytes(file).strip())
            height, width = (float(root.findtext(f"size/{side}", "").strip() or 0) for side in ("height", "width"))
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            line = getattr(error, "position", (1,))[0]
            raise YolonsaError(f"{file}:{line}: not a valid VOC annotation ({error}).") from error
        if root.tag != "annotation":
            raise YolonsaError(f"{file}:1: a VOC annotation starts with <annotation>, not <{root.tag}>.")
        rows = []
        for index, item in enumerate(root.iterfind("object")):
            try:
                rows.append(_parse_object(item, log))
            except ValueError as error:
                line = b"".join(read_bytes(file).split(b"<object")[: index + 1]).count(b"\n") + 1
                log.report(f"{file}:{line}: {error}")
        return Annotation(rows, (height, width))


def _parse_object(item: ElementTree.Element, log: ReadLog) -> BoxRow:
    for tag in _ROTATION_TAGS:
        if (element := item.find(tag)) is not None and (len(element) or (element.text or "").strip("0. \n")):
            raise ValueError(f"rotated boxes in <{tag}> are not supported. Export axis-aligned boxes.")
    try:
        x1, y1, x2, y2 = create_row("", (item.findtext(f"bndbox/{side}", "") for side in _SIDES))[1:5]
        corners = _convert_to_zero_based(min(x1, x2)), _convert_to_zero_based(min(y1, y2)), max(x1, x2), max(y1, y2)
        if item.find("attributes") is not None:
            degrees = float(item.findtext("attributes/attribute[name='rotation']/value") or 0)
            corners = enclose_rotated_box(corners, degrees, log)
        is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
        return create_row(item.findtext("name", ""), corners, is_difficult)
    except ValueError:
        raise ValueError(f"an object needs a number in each of {', '.join(_SIDES)}.") from None


def _convert_to_zero_based(pixel: float) -> float:
    """VOC counts pixels from 1, yet many tools write 0 at the edge."""
    return pixel - 1 if pixel >= 1 else min(pixel, 0)
