import shutil
from html import unescape

import cv2
import numpy as np
import pytest

from yolonsa.config import CheckConfig
from yolonsa.datasets.inventory import Inventory
from yolonsa.errors import YolonsaError
from yolonsa.experiments.check import domain_statistics
from yolonsa.experiments.check.runner import check


def add_images(root, split, count, colour, label, seed):
    random = np.random.default_rng(seed)
    for kind in ("images", "labels"):
        (root / kind / split).mkdir(parents=True)
    for index in range(count):
        texture = cv2.resize(random.uniform(-30, 30, (12, 16)), (200, 100))[..., None]
        cv2.imwrite(str(root / "images" / split / f"{index}.png"), (texture + colour).astype(np.uint8))
        if label is not None:
            (root / "labels" / split / f"{index}.txt").write_text(label)


@pytest.fixture
def data(tmp_path):
    """Dark renders with 20-pixel cars at imgsz=200, and bright, red photos with 40-pixel cars and tiny signs."""
    source_root, target_root = tmp_path / "sim", tmp_path / "real"
    for split, count in (("train", 24), ("val", 4)):
        add_images(source_root, split, count, (60, 60, 60), "0 .5 .5 .1 .2\n1 .2 .2 .1 .2\n", count)
        add_images(target_root, split, count, (130, 150, 190), "0 .5 .5 .2 .4\n2 .2 .2 .025 .05\n", count + 1)
    (tmp_path / "data.yaml").write_text(
        "names: [car, <b>bus, 标志]\n"
        "source: {format: yolo, path: sim, train: images/train, val: images/val}\n"
        "target: {format: yolo, path: real, train: images/train, val: images/val}\n"
    )
    return tmp_path / "data.yaml"


def run_check(data, **keys):
    return check(CheckConfig(data=data, project=data.parent / "runs", imgsz=200, **keys))


def test_counts_box_sizes_and_domain_gap(data, caplog):
    caplog.set_level("INFO", "yolonsa")
    before = set(data.parent.rglob("*"))
    result = run_check(data)
    source, target = result.domains["source"], result.domains["target"]
    assert source.train == domain_statistics.SplitCounts(24, 24, 0, {"car": 24, "<b>bus": 24, "标志": 0})
    assert target.val.boxes == {"car": 4, "<b>bus": 0, "标志": 4}
    assert source.sizes == pytest.approx(20, abs=0.01)
    assert np.unique(target.sizes.round()).tolist() == [5, 40]
    assert target.means[1:] == pytest.approx([190, 150, 130], abs=2)
    assert not result.problems and not source.duplicates and not target.duplicates
    advice = "\n".join(result.advice)
    for expected in (
        "The source has no training box of 标志.",
        "The target has no box of <b>bus,",
        "at imgsz=200, 50% of the target's boxes are under 8 pixels",
        "Objects are larger in the target (car 2.0x)",
        "The target is brighter",
        "more red and less blue",
    ):
        assert expected in advice
    assert caplog.messages[-1] == f"- {result.advice[-1]}"
    html = (result.folder / "report.html").read_text("utf-8")
    assert "<b>" not in html and result.advice[-1] in unescape(html)
    assert result.advice[-1].endswith(f"yolonsa compare data={data} scheme=source,auto seed=0,1,2")
    source_samples, target_samples = html.split("<h2>Counts")[0].split("<h3>Target")
    assert source_samples.count("&lt;b&gt;bus: 1") == target_samples.count("标志: 1") == domain_statistics.EXAMPLE_COUNT
    assert set(data.parent.rglob("*")) - before == {result.folder.parent, result.folder, result.folder / "report.html"}


def test_bad_labels_unreadable_images_and_duplicates_are_reported(data):
    source_root = data.parent / "sim"
    (source_root / "labels/train/3.txt").write_text("0 .5 .5 .1 .2\n0 .5 oops .1 .2\n")
    (source_root / "labels/val/1.txt").write_text("7 .5 .5 .1 .2\n")
    (source_root / "images/train/5.png").write_bytes(b"not an image")
    shutil.copy(source_root / "images/train/7.png", source_root / "images/val/2.png")
    result = run_check(data)
    assert [problem.split(": ")[0] for problem in result.problems] == [
        f"{source_root / 'labels/train/3.txt'}:2",
        f"{source_root / 'labels/val/1.txt'}:1",
    ]
    assert (result.folder / "bad-labels.txt").read_text().splitlines() == result.problems
    assert result.domains["source"].duplicates == [
        (str(source_root / "images/train/7.png"), str(source_root / "images/val/2.png"))
    ]
    assert "5.png" in (result.folder / "unreadable-images.txt").read_text()
    assert [line.split()[0] for line in result.advice[:3]] == ["Fix", "Replace", "Split"]


def test_unlabelled_target_directory(data):
    add_images(data.parent / "photos", "site", 3, (60, 60, 60), None, 9)
    result = run_check(data, target=data.parent / "photos")
    assert result.domains["target"].train.labelled == 0
    assert any("real photos as a val split" in line for line in result.advice)
    assert not any("The target has no box" in line or "brighter" in line for line in result.advice)
    assert result.advice[-1].endswith(f"auto: yolonsa train data={data} target={data.parent / 'photos'}")
    assert not any("compare" in line for line in result.advice)
    assert "0.png: unlabelled" in (result.folder / "report.html").read_text("utf-8")


def test_project_inside_an_image_directory_is_rejected(data):
    project = data.parent / "real/images/train/runs"
    with pytest.raises(YolonsaError, match="among the images"):
        check(CheckConfig(data=data, project=project))
    assert not project.exists()


def test_only_a_sample_is_decoded_and_a_second_check_gets_a_new_directory(data, monkeypatch):
    first = run_check(data)
    decoded, decode = [], cv2.imdecode
    monkeypatch.setattr(cv2, "imdecode", lambda *arguments: decoded.append(1) or decode(*arguments))
    monkeypatch.setattr(domain_statistics, "MAX_DECODED_IMAGES", 3)
    monkeypatch.setattr(domain_statistics, "MAX_COMPARED_IMAGES", 4)
    second = run_check(data)
    assert len(decoded) == 2 * (3 + 4 + domain_statistics.EXAMPLE_COUNT)
    assert second.domains["source"].train == first.domains["source"].train
    assert (first.folder.name, second.folder.name) == ("check", "check2")


def test_unused_files_and_source_without_boxes_are_reported(data):
    add_images(data.parent / "real", "dev", 3, (130, 150, 190), None, 0)
    for label in (data.parent / "sim/labels/train").iterdir():
        label.write_text("")
    result = run_check(data)
    assert any(note.startswith("Target: 3 images are in no split") for note in result.domains["target"].notes)
    assert ["train split has no box" in problem for problem in result.problems] == [True]


def test_report_directory_is_skipped_inside_a_dataset(data):
    output_directory = run_check(data).folder
    assert str(output_directory) not in Inventory().walk(data.parent)
