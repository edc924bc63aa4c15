"""Recognises the format of an annotation file by its content."""

import os
import re

from yolonsa.datasets.io.text import read_head

ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".ndjson", ".csv")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
# The first match wins. A lower-case name is a value of `format`; any other names a format without a reader.
_JSON_SIGNATURES = {
    "labelme": r'"shapes"\s*:\s*\[|"imagePath"\s*:',
    "solo": r'"captures"\s*:\s*\[',
    "bdd100k": r'"box2d"\s*:',
    "Label Studio JSON": r'"rectanglelabels"|"original_width"\s*:',
    "Datumaro JSON": r'"label_id"\s*:|"items"\s*:\s*\[\s*\{\s*"id"',
    "Supervisely JSON": r'"classTitle"\s*:',
    "VIA JSON": r'"shape_attributes"\s*:',
    "CreateML JSON": r'"coordinates"\s*:\s*\{',
    "coco": r'\A\s*\{(?s:.*)"(?:images|annotations)"\s*:\s*\[\s*(?:\]|\{(?s:.*?)"(?:file_name|image_id)")',
    "JSON of an unknown tool": r'"(?:bbox|bounding_?box(?:es)?|bndbox|boxes|x_?min|polygon)"\s*:',
}
_SIGNATURES = {
    ".txt": {
        "kitti": rf"(?m)^[ \t]*[a-z]\S*(?:[ \t]+{_NUMBER}){{14}}",
        "yolo": rf"(?m)(?:^|[ \t,;]){_NUMBER}(?:[ \t,;]+{_NUMBER}){{3}}|\A\s*{_NUMBER}(?:[ \t]+{_NUMBER})+\s*\Z",
    },
    ".xml": {"voc": r"<annotation[\s>/]", "CVAT XML": r"<annotations[\s>]", "XML of an unknown tool": r"<box|<bndbox"},
    ".json": _JSON_SIGNATURES,
    ".jsonl": {"JSON Lines": r'box(?:es)?"\s*:'},
    ".ndjson": {"JSON Lines": r'box(?:es)?"\s*:'},
    ".csv": {"CSV": r"\A.*(?:x_?min|bbox|\bx1\b|region_shape)|\.(?:jpe?g|png)\W+(?:[\d.]+[,;]){4}"},
}
_PATTERNS = {
    suffix: {name: re.compile(pattern, re.IGNORECASE) for name, pattern in signatures.items()}
    for suffix, signatures in _SIGNATURES.items()
}
EMPTY = "empty"  # a text file without content, which is valid in both YOLO and KITTI


def recognise_format(file: str) -> str | None:
    """Return the name of the annotation format of `file`, EMPTY, or None if it holds no annotations."""
    suffix = os.path.splitext(file)[1].lower()
    head = read_head(file) if suffix in _PATTERNS else ""
    if not head.strip():
        return EMPTY if suffix == ".txt" else None
    return next((name for name, pattern in _PATTERNS[suffix].items() if pattern.search(head)), None)
