import pytest

from yolonsa.datasets.labels.marks import is_marked_yolo_text, mark_yolo_text

TEXT = "0 0.500000 0.500000 0.200000 0.200000\n1 0.250000 0.250000 0.100000 0.125000\n"


def test_mark_keeps_values_and_survives_whitespace_changes():
    marked = mark_yolo_text(TEXT)
    assert list(map(float, marked.split())) == pytest.approx(list(map(float, TEXT.split())), abs=1e-6)
    assert is_marked_yolo_text(marked) and is_marked_yolo_text(marked.replace("\n", "\r\n\r\n"))


def test_any_edit_invalidates_mark():
    marked = mark_yolo_text(TEXT)
    first, second = marked.splitlines(keepends=True)
    for edited in (TEXT, "", first, second, marked + first, first + marked, marked.replace("0.200000", "0.200001")):
        assert not is_marked_yolo_text(edited)
