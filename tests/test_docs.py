"""The manual's commands and examples, run on tiny data under the names that it uses, and its links."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from string import Template

import cv2
import numpy as np
import onnx
import pytest
import timm
import yaml
from safetensors.torch import save_file

import yolonsa
from yolonsa import api, cli
from yolonsa.config import RunConfig, StageConfig
from yolonsa.datasets.demo.dataset import draw_dataset
from yolonsa.datasets.demo.workers import CLASS_NAMES
from yolonsa.detectors import zoo
from yolonsa.detectors.loading import ULTRALYTICS_WEIGHTS, build_detector
from yolonsa.engine import train
from yolonsa.engine.pipeline.results import TrainResult
from yolonsa.engine.pipeline.stages import labeller
from yolonsa.experiments.sweep import runner
from yolonsa.experiments.sweep.grid import SweepDefinition, assign_controls
from yolonsa.experiments.sweep.keys import split_sweep_keys
from yolonsa.files import find_config_file, list_builtin_configs
from yolonsa.schemes import load_scheme

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
TRAINING_VERBS = ("train", "compare", "sweep")
# Their commands need the papers' and the benchmarks' datasets.
VALIDATE_ONLY_PAGES = ("papers.md", "benchmarks.md", "detectors.md")


def read_page(page):
    return PAGES[page].read_text("utf-8")


def list_code_blocks(page, language=r"\w*"):
    return [
        code for kind, code in re.findall(r"```(\w*)\n(.*?)```", read_page(page), re.S) if re.fullmatch(language, kind)
    ]


def read_prose(page):
    return re.sub(r"```.*?```", "", read_page(page), flags=re.S)


def iterate_shell_lines(page):
    """Yield the words of each shell line and inline command, with the page's variables substituted."""
    variables = {}
    lines = "".join(list_code_blocks(page, "|sh|bash")).replace("\\\n", " ").splitlines()
    for line in lines + re.findall(r"`((?:yolonsa|python) [^`]+)`", read_prose(page)):
        words = shlex.split(Template(line).safe_substitute(variables), comments=True)
        if len(words) == 1 and re.match("[A-Z]+=", words[0]):
            variables.update([words[0].split("=", 1)])
        elif words:
            yield words


def iterate_commands(page):
    """Yield the verb and keys of each complete yolonsa command."""
    for words in iterate_shell_lines(page):
        if words[0] in ("yolonsa", "torchrun"):
            verb, *pairs = words[words.index("yolonsa") + 1 :]
            if pairs and not any(word.endswith(("...", "--help")) for word in pairs):
                yield verb, dict(pair.split("=", 1) for pair in pairs)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory, tiny_model):
    """A directory with the files that the manual names."""
    directory = tmp_path_factory.mktemp("home")
    draw_dataset(directory, 6, 2, 8, 3).rename(directory / "demo.yaml")
    ultralytics_data = {"path": "source", "train": "images/train", "val": "images/val", "names": CLASS_NAMES}
    (directory / "sim.yaml").write_text(yaml.safe_dump(ultralytics_data))
    for part in ("images", "labels"):
        shutil.copytree(directory / "target" / part, directory / "photos", dirs_exist_ok=True)
    for label in sorted(directory.glob("photos/train/*.txt"))[4:]:
        label.unlink()
    photo = cv2.imread(shutil.copy(next(directory.glob("photos/val/*.jpg")), str(directory / "photo.jpg")))
    video = cv2.VideoWriter(str(directory / "site.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 5, photo.shape[1::-1])
    video.write(photo)
    video.release()
    build_detector(str(tiny_model), CLASS_NAMES, False).save(directory / "best.pt", 64)
    (directory / "benchmarks").symlink_to(ROOT / "benchmarks")
    (directory / "vit").mkdir()
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), directory / "vit/model.safetensors")
    vit_config = {"architecture": "test_vit", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (directory / "vit/config.json").write_text(json.dumps(vit_config))
    for code in (code for page in PAGES for code in list_code_blocks(page, "yaml")):
        if match := re.match(r"# (\S+\.yaml)\n", code):
            (directory / match[1]).write_text(code)
    return directory


@pytest.fixture
def working_directory(template_directory, tiny_model, tmp_path, monkeypatch):
    """Change to a copy of `template_directory`, and reduce every run to one step per stage of a tiny model."""
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "home"))
    # The reports have their own tests, and take longer than these runs.
    monkeypatch.setattr(train, "write_run_page", lambda directory: (directory / "report.html").touch())
    monkeypatch.setattr(runner, "write_sweep_report", lambda directory, *_: (directory / "report.html").touch())

    vit_directory = template_directory / "vit"

    def shrink_verb(verb):
        def run_verb(**keys):
            if "resume" not in keys:
                keys |= {"imgsz": 64, "batch": 4, "steps": 1, "device": "cpu", "foundation": vit_directory}
                keys |= {"foundation_views": 8} | ({} if keys.get("model") == "best.pt" else {"model": tiny_model})
                keys = {key: value for key, value in keys.items() if not key.endswith(("time", "epochs"))}
            return verb(**keys)

        return run_verb

    for name in TRAINING_VERBS:
        verb = shrink_verb(getattr(api, name))
        monkeypatch.setattr(api, name, verb)
        monkeypatch.setattr(yolonsa, name, verb)


@pytest.mark.parametrize("page", [page for page in PAGES if list(iterate_commands(page))])
def test_keys_and_names_exist(page, template_directory):
    models = {
        *zoo.NAMES,
        *list_builtin_configs("model"),
        *ULTRALYTICS_WEIGHTS,
        *(name.replace(".pt", "") for name in ULTRALYTICS_WEIGHTS),
    }
    with chdir(template_directory):
        for verb, keys in iterate_commands(page):
            if verb in ("compare", "sweep"):
                sweep_config, training_keys = split_sweep_keys(keys)
                definition = (
                    SweepDefinition.load(find_config_file("sweep", sweep_config.cfg))
                    if sweep_config.cfg
                    else SweepDefinition([{}])
                ).apply_overrides(training_keys, sweep_config.control)
                assign_controls(definition.list_trials(), definition.control)
                configs = [trial.config for trial in definition.list_trials()]
            else:
                configs = [cli.VERBS[verb](**keys)]
            for config in configs if verb in TRAINING_VERBS else []:
                assert load_scheme(config).stages
                assert config.model in models or config.model.endswith((".pt", ".weights", ".yaml"))
            if "data" in keys and page != "benchmarks.md":
                assert find_config_file("data", keys["data"])


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if list(iterate_commands(page)) and page not in (*VALIDATE_ONLY_PAGES, "adapting.md")],
)
def test_commands_run_in_order(page, working_directory):
    if page == "deploy.md":
        Path("runs/train/weights").mkdir(parents=True)
        shutil.copy("best.pt", "runs/train/weights")
    command_count = 0
    for verb, keys in iterate_commands(page):
        # The sweeps need the papers' datasets, and an INT8 export takes half a minute.
        if keys.keys() & {"cfg", "int8"} or (page == "experiments.md" and verb != "check"):
            continue
        existing_paths = set(Path("runs").rglob("*"))
        assert cli.main([verb, *(f"{key}={value}" for key, value in keys.items())]) == 0, (verb, keys)
        assert verb == "val" or "resume" in keys or set(Path("runs").rglob("*")) > existing_paths
        command_count += 1
    assert command_count


def test_walk_from_videos_ends_in_an_onnx_file_with_thresholds(
    working_directory, block_dataset, block_weights, write_video
):
    """Run every command of adapting.md, on renders and videos of blocks, and label the sample as its step 3 says."""
    content = {"path": str(block_dataset / "renders"), "train": "train/images", "val": "val/images"}
    Path("sim.yaml").write_text(yaml.safe_dump(content | {"names": ["blé", "red"]}))
    shutil.rmtree("photos")
    shutil.copytree(block_dataset / "photos", "photos")
    shutil.copy(block_weights, "best.pt")
    for seed, name in enumerate(["videos/gate.mp4", "videos/yard/0001.mov", "site.mp4"]):
        write_video(Path(name), seed=seed)
    video_paths = {path: path.read_bytes() for path in Path("videos").rglob("*.m??")}
    for verb, keys in iterate_commands("adapting.md"):
        if keys.get("name") == "site":  # one step cannot train a detector, so the walk starts from one
            keys["model"] = "best.pt"
        if verb == "val":
            label_blocks(Path(keys["target"]))
        assert cli.main([verb, *(f"{key}={value}" for key, value in keys.items())]) == 0, (verb, keys)

    metadata = {entry.key: entry.value for entry in onnx.load("runs/site/weights/best.onnx").metadata_props}
    thresholds = json.loads(metadata["thresholds"])
    assert thresholds.keys() == {"blé", "red"} and all(0.05 < conf < 1 for conf in thresholds.values())
    assert "16 target val images" in metadata["thresholds_origin"]
    predictions = list(map(json.loads, Path("runs/predict/detections.jsonl").read_text("utf-8").splitlines()))
    detections = [pair for row in predictions for pair in zip(row["names"], row["scores"], strict=True)]
    assert len(predictions) == 8 and 10 <= len(detections) <= 20
    assert all(score >= thresholds[name] for name, score in detections)
    assert len(Path("runs/label/pick.txt").read_text().splitlines()) == 16
    assert {path: path.read_bytes() for path in Path("videos").rglob("*") if path.is_file()} == video_paths


def label_blocks(directory):
    """Write a YOLO label for each image of `directory`, with the box around each block colour."""
    names = (directory / "labels/classes.txt").read_text("utf-8").split()
    for path in directory.glob("images/*"):
        pixels, rows = cv2.imread(str(path)), []
        for name, bgr in (("red", (30, 30, 230)), ("blé", (230, 30, 30))):
            left, top, width, height = cv2.boundingRect((np.abs(pixels - np.array(bgr)).max(2) < 40).astype(np.uint8))
            box = np.divide([left + width / 2, top + height / 2, width, height], pixels.shape[1::-1] * 2)
            rows.append([names.index(name), *box])
        np.savetxt(directory / f"labels/{path.stem}.txt", rows, "%g")


# The example in detectors.md is trained in tests/detectors.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page, "python") and page != "detectors.md"]
)
def test_python_examples_run(page, working_directory, capsys):
    namespace = {"yolonsa": yolonsa}
    for code in list_code_blocks(page, "python"):
        exec(compile(code, page, "exec"), namespace)
        output = capsys.readouterr().out
        for expected in re.findall(r"print\(.*\)  # (.*)", code):
            assert expected in output


def test_documented_labeller_provides_the_pseudo_labels(working_directory, monkeypatch):
    namespace = {}
    exec(list_code_blocks("labellers.md", "python")[0], namespace)
    monkeypatch.setattr(labeller, "EnsembleLabeller", namespace["YoloLabeller"])
    result = yolonsa.train(data="sim.yaml", target="photos")
    assert [(stage.name, stage.steps) for stage in result.stages[-3:]] == [("labeller", 0), ("adapt", 1), ("refine", 1)]


def test_run_directory_matches_its_table_and_plots_the_readme_figure(working_directory):
    directory = yolonsa.train(data="demo.yaml", scheme="ycsvr").folder
    section = read_page("adapting.md").split("## The run directory")[1].split("\n## ")[0]
    expected_names = set(re.findall(r"^\| `([\w.]+)[^`]*` \|", section, re.M)) - {"resume"}
    assert {path.name for path in directory.glob("[!.]*")} == expected_names

    plot_before_and_after = runpy.run_path(str(ROOT / "benchmarks/picture.py"))["plot_before_and_after"]
    figure = plot_before_and_after(TrainResult.load(directory), [0, 1])
    before, after = (subfigure.get_suptitle() for subfigure in figure.subfigs)
    assert "stage virtual" in before and "stage real" in after and "drawn" in after and len(figure.axes) == 4


@pytest.mark.parametrize("page", PAGES)
def test_scripts_options_and_links_exist(page):
    for words in iterate_shell_lines(page):
        if words[0] == "python" and words[1].endswith(".py"):
            source = (ROOT / words[1]).read_text("utf-8")
            assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text("utf-8")
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / (name or page)
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", read_prose(target.name), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link


def test_readme_lists_every_page():
    assert set(re.findall(r"\| \[.*\]\((?:docs/)?(.*\.md)\) \|", read_page("README.md"))) == PAGES.keys() - {
        "README.md"
    }


def test_every_scheme_is_described_with_keys_that_exist():
    identifiers = set(re.findall(r"`([\w-]+)`", read_prose("schemes.md")))
    assert list_builtin_configs("scheme").keys() <= identifiers
    assert {
        name for name in identifiers if "_" in name
    } <= StageConfig.model_fields.keys() | RunConfig.model_fields.keys()


def test_keys_page_is_current():
    assert read_page("keys.md") == runpy.run_path(str(ROOT / "docs/keys.py"))["format_page"](), (
        "Run: python docs/keys.py"
    )
