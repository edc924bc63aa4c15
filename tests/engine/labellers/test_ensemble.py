"""The assignment of classes to labellers, their fused labels, and auto from a trained detector."""

import numpy as np
import pytest
import torch
import yaml
from torchvision.ops import box_iou

import yolonsa
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.records import Record
from yolonsa.detectors.loading import build_detector, load_detector
from yolonsa.engine.labellers import ensemble
from yolonsa.engine.labellers.evidence import compute_separability, compute_stability
from yolonsa.engine.labellers.foundation import FoundationLabeller
from yolonsa.engine.labellers.protocol import PseudoLabels
from yolonsa.engine.pipeline.stages import detector as detector_stage

DESTRUCTIVE_KEYS = {"lr0": 3.0, "warmup": 0, "ema": 0}


@pytest.fixture
def train(short_run_keys, stub_report, tiny_vit_directory, tmp_path):
    keys = {"scheme": "auto", "shots": 0, "steps": 2, "foundation": tiny_vit_directory, "foundation_views": 8}
    return lambda **overrides: yolonsa.train(**short_run_keys | keys | {"project": tmp_path / "runs"} | overrides)


@pytest.fixture
def stage_labels(monkeypatch):
    """The pseudo-labelled records of each stage that has any."""
    labels, has_labels = [], detector_stage._has_pseudo_labels
    monkeypatch.setattr(
        detector_stage,
        "_has_pseudo_labels",
        lambda records, stage: labels.append(records) or has_labels(records, stage),
    )
    return labels


@pytest.fixture
def save_model(block_weights, tmp_path):
    """Save the trained block detector with other class names. Those after the second predict nothing."""

    def save(names):
        detector = build_detector(str(block_weights), ["red", "blé", *names[2:]], True).eval()
        detector.names = names
        detector.save(tmp_path / "general.pt", 64)
        return tmp_path / "general.pt"

    return save


def read_assignments(result):
    stages = yaml.safe_load((result.folder / "config.yaml").read_bytes())["plan"]["stages"]
    (assignments,) = (stage["assignments"] for stage in stages if stage["name"] == "labeller")
    return dict(zip(result.names, (assignment["labellers"] for assignment in assignments), strict=True))


def compute_recall(records, block_dataset):
    truth = load_data(str(block_dataset / "data.yaml"), None, None).target.read_split("train").records
    matches = [
        (box_iou(torch.tensor(expected.boxes), torch.tensor(actual.boxes)).numpy() > 0.5)
        & (expected.classes[:, None] == actual.classes)
        for actual, expected in zip(records, truth, strict=True)
    ]
    return np.concatenate([match.any(1) for match in matches]).mean()


def test_general_model_labels_its_classes_without_the_vit(train, save_model, stage_labels, block_dataset, capsys):
    result = train(model=save_model(["red", "blé", "bus"]), foundation="missing/vit")
    assert [stage.name for stage in result.stages] == ["start", "labeller", "adapt"]
    assert read_assignments(result) == {"Blé": {"initial": "blé"}, "RED": {"initial": "red"}}
    assert compute_recall(stage_labels[-1], block_dataset) > 0.8
    assert "Labeller of RED: initial (initial knows it by name, stability" in capsys.readouterr().out
    assert any(note.startswith("Labeller of RED") for note in result.notes)


def test_class_is_matched_by_agreement_with_true_labels(train, save_model, stage_labels, block_dataset):
    result = train(model=save_model(["red", "sapphire", "bus"]))
    assignments = read_assignments(result)
    assert assignments["RED"] == {"initial": "red"}
    assert assignments["Blé"]["initial"] == "sapphire" and len(assignments["Blé"]) == 2
    assert compute_recall(stage_labels[0], block_dataset) > 0.8


def test_unstable_model_labels_nothing(train, save_model, monkeypatch):
    monkeypatch.setattr(ensemble, "compute_stability", lambda *_: 0.1)
    assignments = read_assignments(train(model=save_model(["red", "blé", "bus"])))
    assert not any("initial" in labellers for labellers in assignments.values())


@pytest.mark.parametrize(("separability", "expected"), [(0.1, "detector"), (0.9, "foundation")])
def test_vit_labels_only_classes_that_it_separates(train, block_weights, monkeypatch, separability, expected):
    monkeypatch.setattr(FoundationLabeller, "measure_separability", lambda _: separability)
    assert list(read_assignments(train(model=block_weights))["RED"]) == ["initial", expected]


@pytest.mark.parametrize("is_fitted", [False, True])
def test_detector_labels_only_once_it_fits_its_training_labels(train, block_weights, is_fitted, tmp_path, capsys):
    stages = [
        {"name": "labeller", "trains": "labeller", "labellers": "detector", "streams": {"source": 1, "unlabelled": 1}},
        {"name": "adapt", "labels": "both", "streams": {"source": 1, "unlabelled": 1}},
    ]
    (tmp_path / "scheme.yaml").write_text(yaml.safe_dump({"defaults": {"epochs": 1}, "stages": stages}))
    result = train(scheme=tmp_path / "scheme.yaml", model=block_weights, pretrained=is_fitted)
    assert ("pseudo_labels" in (result.folder / "results.csv").read_text()) == is_fitted
    assert ("too low to label" in capsys.readouterr().out) != is_fitted


def test_user_labeller_needs_no_source(train, block_weights, block_dataset, stage_labels, tmp_path):
    content = yaml.safe_load((block_dataset / "data.yaml").read_bytes())
    del content["source"]
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(content | {"path": str(block_dataset)}))
    result = train(data=tmp_path / "data.yaml", labeller=block_weights)
    assert [stage.name for stage in result.stages] == ["labeller", "adapt"]
    assert read_assignments(result) == {"Blé": {"user": "blé"}, "RED": {"user": "red"}}
    assert compute_recall(stage_labels[-1], block_dataset) > 0.8


def test_transformers_labeller_maps_its_classes(train, stage_labels, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    config = transformers.YolosConfig(**sizes, num_detection_tokens=2, id2label={0: "bus", 1: "red"})
    model = transformers.YolosForObjectDetection(config)
    model.class_labels_classifier.layers[-1].bias.data[1] = 5
    model.save_pretrained(tmp_path / "yolos")
    transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(tmp_path / "yolos")
    assert read_assignments(train(labeller=tmp_path / "yolos"))["RED"] == {"user": "red"}
    for record in stage_labels[0]:
        assert record.boxes[record.classes == 1][0] == pytest.approx([0.25, 0.25, 0.75, 0.75], abs=0.02)


@pytest.mark.parametrize(
    ("keys", "message"), [({"labeller": "missing.pt"}, "missing.pt"), ({"scheme": "nsa"}, "labeller stage")]
)
def test_unusable_labeller_is_refused(train, block_weights, keys, message):
    with pytest.raises(yolonsa.YolonsaError, match=message):
        train(**{"labeller": block_weights} | keys)


def test_stage_without_pseudo_labels_leaves_out_the_unlabelled_images(train, monkeypatch):
    to_records = PseudoLabels.to_records

    def lower_scores(labels):
        return [Record(row.image, row.boxes, row.classes, False, row.scores / 1e3) for row in to_records(labels)]

    monkeypatch.setattr(PseudoLabels, "to_records", lower_scores)
    result = train(**{"refine.labels": "labeller"})
    assert sum("got no pseudo-labels" in note for note in result.notes) == 2
    assert "pseudo_labels" not in (result.folder / "results.csv").read_text()
    result = train(**{"refine.labels": "labeller", "stages": {"refine": {"streams": {"unlabelled": 1}}}})
    assert result.stages[-1].steps == 0 and any("left the weights unchanged" in note for note in result.notes)
    assert result.stages[-1].target == result.stages[-2].target


@pytest.mark.parametrize(("scheme", "keeps_start"), [("auto", True), ("source", False)])
def test_only_auto_delivers_the_start_after_a_significant_loss(train, save_model, short_run_keys, scheme, keeps_start):
    result = train(model=save_model(["red", "blé", "bus"]), scheme=scheme, **DESTRUCTIVE_KEYS)
    last = result.stages[-1]
    assert last.target.ap50 < 30 < 80 < result.start.target.ap50
    delivered, trained = (
        yolonsa.val(model=path, data=short_run_keys["data"], device="cpu").target.ap50
        for path in (result.weights, result.weights.with_name(f"{last.name}.pt"))
    )
    assert trained < 30
    assert delivered == pytest.approx(result.start.target.ap50 if keeps_start else trained, abs=1)
    assert load_detector(result.weights)[0].names == result.names
    assert ("holds the initial model" in result.notes[-1]) == keeps_start


def test_stability_is_the_shared_fraction_of_score():
    def create_records(boxes, scores):
        return [Record("", np.float32(boxes), np.zeros(len(scores), np.int16), False, np.float32(scores))]

    first = create_records([[0, 0, 0.4, 0.4], [0.6, 0.6, 1, 1]], [0.8, 0.4])
    second = create_records([[0, 0, 0.4, 0.45]], [0.6])
    assert compute_stability(first, second, 0) == pytest.approx(2 * 0.6 / 1.8)
    assert compute_stability(first, first, 0) == pytest.approx(1)
    assert compute_stability(first, second, 1) == 0


def test_separability_is_one_for_distinct_classes_and_near_zero_for_noise():
    torch.manual_seed(0)
    classes, groups = torch.arange(400) % 4, torch.arange(400) // 100
    assert compute_separability(torch.eye(4)[classes], classes, groups) == pytest.approx(1)
    assert compute_separability(torch.randn(400, 16), classes, groups) == pytest.approx(0, abs=0.1)
    assert compute_separability(torch.randn(400, 16), classes * 0, groups) is None
