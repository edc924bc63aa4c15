"""What a run states about its result, with and without target val labels."""

import re
import shlex
import shutil
from html import unescape

import cv2
import numpy as np
import pytest

import yolonsa
from yolonsa import cli
from yolonsa.engine.pipeline.evidence import score_sample
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.reporting.label_free import build_photo_section


@pytest.fixture
def keys(short_run_keys, block_weights, tmp_path):
    return short_run_keys | {"model": block_weights, "project": tmp_path / "my runs"}


@pytest.fixture
def photos(block_dataset, tmp_path):
    return shutil.copytree(block_dataset / "photos/train/images", tmp_path / "photos")


def read_page(result):
    html = unescape((result.folder / "report.html").read_text("utf-8"))
    return re.search('class="summary">(.*)</p>', html)[1], re.findall("<h2>(.*)</h2>", html), html


def test_run_without_labels_leads_with_the_photos_and_its_sample_can_be_scored(
    keys, photos, block_dataset, tiny_vit_directory, capsys
):
    result = yolonsa.train(**keys | {"target": photos, "scheme": "auto", "foundation": tiny_vit_directory})
    evidence, output = result.label_free, capsys.readouterr().out
    assert TrainResult.load(result.folder) == result
    assert list(evidence.detections) == ["start", "adapt"]
    for name, weights in (("start", keys["model"]), ("adapt", result.weights)):
        counts = yolonsa.predict(model=weights, source=photos, save=False, device="cpu", project=keys["project"]).counts
        assert sum(evidence.detections[name].values()) == sum(counts.values()) > 9
    assert evidence.agreement["initial labeller and best.pt"]["RED"] > 50
    assert evidence.agreement["initial labeller and foundation labeller"]["RED"] < 50

    headline, titles, _ = read_page(result)
    assert headline.startswith("best.pt detects") and "AP" not in headline
    assert titles[:5] == ["Real photos, before and after", "Detections", "Agreement", "To get a score", "Stages"]
    assert (
        output.index("best.pt detects") < output.index("Agreement") < output.index("AP50 ", output.index("in percent"))
    )

    copies = list((result.folder / "to-label/images").iterdir())
    assert len(copies) == evidence.sample.images > 1
    assert evidence.sample.objects == pytest.approx(2 * len(copies), rel=0.5)
    for copy in copies:
        label = block_dataset / f"photos/train/labels/{copy.stem.partition('-')[2]}.txt"
        shutil.copy(label, result.folder / f"to-label/labels/{copy.stem}.txt")
    capsys.readouterr()
    assert not cli.main(shlex.split(re.search("yolonsa (val .*)", output)[1]))
    output = capsys.readouterr().out
    assert f"Target: {len(copies)} images" in output and float(re.search(r"all +\d+ +(\S+)", output)[1]) > 50


def test_source_only_run_shows_the_target_photos(keys, photos, tiny_model, stub_report):
    result = yolonsa.train(**keys | {"target": photos, "scheme": "source", "model": tiny_model})
    assert (result.label_free.images, list(result.label_free.detections)) == (9, ["source"])
    assert not result.label_free.agreement


def test_report_leads_with_the_initial_model_if_it_is_delivered(keys, capsys):
    result = yolonsa.train(**keys | {"scheme": "auto", "lr0": 3.0, "warmup": 0, "ema": 0})
    assert result.keeps_start and TrainResult.load(result.folder) == result
    headline, titles, html = read_page(result)
    assert headline.startswith(f"best.pt is the initial model, which scores AP50 {result.start.target.ap50:.1f} ")
    assert headline.endswith(result.notes[-1]) and html.count(result.notes[-1]) == 1
    assert result.notes[-1] in capsys.readouterr().out
    assert {"Thresholds", "Errors", "Confusion matrix", "What to render next"} <= set(titles)
    point = result.start.target.classes["RED"].operating_point
    assert f"RED</td><td>9</td><td>{point.conf:.3f}</td><td>{point.precision:.1f}</td>" in html


def write_frames(directory, scene_count, frame_count):
    """Write frames of static scenes with a moving block, each frame twice."""
    generator = np.random.default_rng(0)
    for scene in range(scene_count):
        background = cv2.resize(generator.integers(0, 256, (16, 16, 3), np.uint8), (64, 64))
        for frame in range(frame_count):
            image = background.copy()
            image[20:36, 8 * frame : 8 * frame + 16] = 255
            for copy in "ab":
                cv2.imwrite(str(directory / f"{scene}-{frame}-{copy}.png"), image)
    (directory / "damaged.png").write_bytes(b"not an image")
    return sorted(map(str, directory.iterdir()))


@pytest.mark.parametrize(("scene_count", "expected_count"), [(35, 35), (2, 8)])
def test_sample_has_one_frame_of_each_scene_unless_there_are_few(tmp_path, scene_count, expected_count):
    selected, distinct_count = score_sample.select_score_images(write_frames(tmp_path, scene_count, 4))
    assert (len(selected), distinct_count) == (expected_count, scene_count)
    assert len({path.removesuffix("a.png").removesuffix("b.png") for path in selected}) == expected_count


def test_tiled_run_shows_tiles_and_samples_whole_photos(keys, photos, stub_report):
    result = yolonsa.train(**keys | {"target": photos, "scheme": "source", "tile": 96})
    assert result.label_free.is_tiled and result.label_free.images > 9
    assert len(build_photo_section(result.folder, result.label_free).image_rows) == 4
    originals = {path.read_bytes() for path in photos.iterdir()}
    assert {path.read_bytes() for path in (result.folder / "to-label/images").iterdir()} <= originals
