import json
import os
import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import asdict
from html import unescape
from xml.etree import ElementTree

import cv2
import matplotlib
import numpy as np
import pytest

from yolonsa.datasets.records import Record
from yolonsa.evaluation.matching import Detections
from yolonsa.evaluation.scorer import Evaluation
from yolonsa.reporting.glossary import define_loss_terms
from yolonsa.reporting.run_page import read_training_log, write_run_page

NAMES = ["<script>document.title='ran'</script>", "$\\bad{$ & co", "_hidden", "安全帽\x1b"]
SHOWN_NAMES = ["安全帽\\x1b", *NAMES[:3]]  # by descending misses
BOXES = np.array([[0.2 * index + 0.05, 0.3, 0.2 * index + 0.2, 0.7] for index in range(4)], np.float32)
CLASSES = np.arange(4, dtype=np.int16)


def create_evaluation(records, detection_counts):
    """Detect the first `detection_counts[i]` boxes of image i exactly."""
    detections = [
        Detections(BOXES[:count], CLASSES[:count], np.full(count, 0.9, np.float32)) for count in detection_counts
    ]
    return Evaluation(NAMES, records, detections)


def create_run_directory(tmp_path, labels=True):
    run_directory = tmp_path / "run"
    (run_directory / "pictures").mkdir(parents=True)
    images = [str(tmp_path / f"{name}.jpg") for name in ("gained", "lost", "missed", "fine")]
    for path in [*images, str(run_directory / "pictures" / "views.jpg")]:
        cv2.imwrite(path, np.full((90, 160, 3), 90, np.uint8))
    records = [Record(image, BOXES, CLASSES) for image in images]
    stages = []
    for name, detection_counts in (("virtual", [0, 4, 0, 4]), ("_real", [4, 3, 0, 4])):
        result = create_evaluation(records, detection_counts)
        if labels:
            result.save(run_directory / "evaluations" / f"{name}.npz")
        scores = {"source": asdict(result.score), "target": asdict(result.score) if labels else None}
        stages.append({"name": name, "steps": 1000, "seconds": 30.0, "shared": False, **scores})
    metrics = {"format": 1, "scheme": "nsa", "model": "yolo11n.pt", "names": NAMES, "drawn": True, "seconds": 61.0}
    (run_directory / "metrics.json").write_text(json.dumps(metrics | {"notes": ["<b>note</b>"], "stages": stages}))
    rows = [f"virtual,{step},1,0.01,{9 / step**0.3},," for step in range(1, 601)]
    rows += [f"_real,{step},1,0.01,{3 / step},0.2,{step}" for step in range(1, 6)]
    (run_directory / "results.csv").write_text(
        "\n".join(["stage,step,seconds,lr,loss/box,loss/lid,pseudo_labels", *rows])
    )
    return run_directory


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return write_run_page(create_run_directory(tmp_path_factory.mktemp("page")))


def test_page_shows_the_scores_and_examples_of_the_run(page):
    html = unescape(page.read_text("utf-8"))
    assert "best.pt scores AP50 69.1 on 4 target val images (COCO 101-point AP)." in html
    assert "went from 50.5 (stage virtual, 1,000 steps) to 69.1, a gain of 18.6 (95% interval -" in html
    assert re.findall("<h3>(.*)</h3>", html) == [
        *(f"Missed {name}, large: {count} of 4" for name, count in zip(SHOWN_NAMES, (2, 1, 1, 1), strict=True)),
        "Largest gain: gained.jpg",
        "Largest loss, most false negatives: lost.jpg",
        "Most false negatives: missed.jpg",
    ]
    assert re.findall("</i>((?:correct|false|missed): .)", html)[:6] == [
        *("correct: 0", "false: 0", "missed: 4"),
        *("correct: 4", "false: 0", "missed: 0"),
    ]
    assert "<dt>box</dt>" in html and "<dt>lid</dt>" not in html
    for caption in ("Losses of stage virtual", "Losses of stage _real", "Pseudo-labels kept", "views"):
        assert f'<figcaption>{caption} <span class="drawn">drawn data' in html


def test_names_are_escaped_and_all_resources_are_inline(page):
    html = page.read_text("utf-8")
    assert "<script" not in html and "<b>" not in html and "\x1b" not in html
    assert all(uri.startswith("data:image/") for uri in re.findall('(?:src|href)="([^"]*)', html))
    plots = [ElementTree.fromstring(b64decode(svg)) for svg in re.findall('svg\\+xml;base64,([^"]*)', html)]
    assert {*NAMES[:3], "安全帽\\x1b"} <= set(plots[0].itertext())
    assert "</i>_hidden</li>" in html


def test_page_without_target_labels_has_a_notice_and_preserves_matplotlib_state(tmp_path):
    with matplotlib.rc_context({"font.size": 31, "text.usetex": True}):
        before = matplotlib.rcParams.copy()
        html = write_run_page(create_run_directory(tmp_path, labels=False)).read_text("utf-8")
        assert dict.items(matplotlib.rcParams) == dict.items(before)
    assert not matplotlib.pyplot.get_fignums()
    assert "no labelled val images" in html and "in the source val images" in html
    assert "Before and after" not in html


def test_start_stage_is_the_baseline_and_missing_images_are_listed(tmp_path):
    run_directory = create_run_directory(tmp_path)
    records = Evaluation.load(run_directory / "evaluations" / "virtual.npz").records
    create_evaluation(records, [0, 0, 0, 0]).save(run_directory / "evaluations" / "start.npz")
    (tmp_path / "missed.jpg").unlink()
    html = write_run_page(run_directory).read_text("utf-8")
    assert "from 0.0 (start) to 69.1, a gain of" in html and "<figcaption>At the start" in html
    assert "missed.jpg is not readable" in html


def test_heavy_view_terms_are_defined():
    definitions = define_loss_terms(["hid_sides", "hid_box", "hid_sides", "custom"])
    assert list(definitions) == ["sides", "box", "hid_sides, hid_box"]


def test_a_long_log_is_averaged(page):
    log = read_training_log(page.parent)
    box = log[(log["stage"] == "virtual") & (log["column"] == "loss/box")]
    assert len(box) == 150
    assert box.iloc[0]["value"] == pytest.approx(np.mean([9 / step**0.3 for step in (1, 2, 3, 4)]))


def test_a_run_that_logged_no_step_has_no_training_section(tmp_path):
    run_directory = create_run_directory(tmp_path, labels=False)
    (run_directory / "results.csv").write_text("stage,step,seconds,lr\n")
    assert "<h2>Training</h2>" not in write_run_page(run_directory).read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_browser_renders_special_characters_as_text(page, tmp_path):
    # Without the Content-Security-Policy, an unescaped name would execute. The added script reports the DOM.
    probe = """<script>onload = () => document.body.textContent = JSON.stringify({title: document.title,
        cells: [...document.querySelectorAll('td')].map(cell => cell.textContent),
        widths: [...document.images].map(image => image.naturalWidth)})</script></body>"""
    html = re.sub("<meta http-equiv.*", "", page.read_text("utf-8")).replace("</body>", probe)
    (tmp_path / "probe.html").write_text(html, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    rendered = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert rendered["title"] == "run: nsa, yolo11n.pt"
    assert {*NAMES[:3], "安全帽\\x1b"} <= set(rendered["cells"])
    assert len(rendered["widths"]) == 21 and min(rendered["widths"]) > 0
