"""Runs on photos that are annotated for one of a model's two classes."""

import shutil
from dataclasses import replace

import pytest
import yaml

import yolonsa
from yolonsa.adaptation.label_completion import LabelCompleter
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.engine.pipeline.stages import detector as detector_stage
from yolonsa.evaluation.scorer import Evaluation

pytestmark = pytest.mark.usefixtures("stub_report")


@pytest.fixture
def remove_blue_labels(block_dataset, tmp_path):
    """A function that copies the block dataset without the class `Blé` in the given splits, and returns its file."""

    def copy_dataset(*splits):
        directory = shutil.copytree(block_dataset, tmp_path / "blocks")
        for path in (path for split in splits for path in (directory / split / "labels").iterdir()):
            path.write_text("".join(line for line in path.read_text().splitlines(True) if line.startswith("1 ")))
        return directory / "data.yaml"

    return copy_dataset


@pytest.fixture
def trainers(monkeypatch):
    """The trainer of each detector stage, by stage name."""
    trainers, train_with_callbacks = {}, detector_stage.train_with_callbacks

    def record_and_train(trainer, *arguments):
        trainers[trainer.stage.name] = trainer
        train_with_callbacks(trainer, *arguments)

    monkeypatch.setattr(detector_stage, "train_with_callbacks", record_and_train)
    return trainers


@pytest.fixture
def train(short_run_keys, block_weights, tmp_path):
    return lambda **keys: yolonsa.train(
        **short_run_keys | {"model": block_weights, "project": tmp_path / "runs"} | keys
    )


@pytest.mark.parametrize(("scheme", "split"), [("oracle", "photos/train"), ("source", "renders/train")])
def test_unannotated_class_is_pseudo_labelled_and_kept(train, remove_blue_labels, trainers, scheme, split):
    result = train(data=remove_blue_labels(split), scheme=scheme, steps=50, lr0=0.005)
    assert min(row.ap50 for row in result.stages[-1].target.classes.values()) > 80
    trainer = trainers[scheme]
    batch = replace(trainer.loader, cache=ImageCache(0)).get_batch(0)
    boxes = trainer.criterion.prepare_inputs(batch).augmentation_input.boxes
    assert [sorted(row[row >= 0].tolist()) for row in boxes.classes] == [[0, 1]] * 4
    assert trainer.criterion.completer.model is not trainer.ema.model


def test_only_a_model_that_knows_the_class_completes_labels(train, remove_blue_labels, trainers, tiny_model):
    data = remove_blue_labels("photos/train")
    train(data=data, model=tiny_model, scheme="ycvr", steps=1)
    assert trainers["virtual"].criterion.completer is None
    assert isinstance(trainers["real"].criterion.completer, LabelCompleter)
    train(data=data, model=tiny_model, scheme="oracle", steps=1)
    assert trainers["oracle"].criterion.completer is None


def test_teacher_completes_labels_in_a_stage_that_it_labels(train, remove_blue_labels, trainers):
    train(data=remove_blue_labels("renders/train"), scheme="nsa", steps=1)
    criterion = trainers["s3"].criterion
    assert criterion.completer.model is criterion.teacher.model
    assert criterion.completer.image_indices.tolist() == [0, 1]


def test_labeller_completes_the_labelled_photos(train, remove_blue_labels, trainers, block_weights, tiny_model):
    keys = {"scheme": "auto", "shots": 4, "model": tiny_model, "labeller": block_weights, "steps": 1}
    train(data=remove_blue_labels("photos/train"), **keys)
    streams = trainers["adapt"].loader.streams
    assert [sorted(record.classes.tolist()) for record in streams["labelled"]] == [[0, 1]] * 4
    assert len(streams["unlabelled"]) == 5


def test_unannotated_class_is_not_scored(train, remove_blue_labels):
    result = train(data=remove_blue_labels("photos/val"), scheme="source", steps=1)
    assert [list(stage.target.classes) for stage in result.stages] == [["RED"]] * 2
    for name in ("start", "source"):
        detections = Evaluation.load(result.folder / "evaluations" / f"{name}.npz").detections
        assert {index for image in detections for index in image.classes.tolist()} == {1}


def test_class_unknown_to_the_labeller_is_not_background_in_unlabelled_photos(
    train, remove_blue_labels, trainers, tiny_vit_directory, tmp_path
):
    streams = {"labelled": 1, "unlabelled": 1}
    stages = [
        {"name": "labeller", "trains": "labeller", "streams": streams},
        {"name": "adapt", "labels": "labeller", "streams": streams},
    ]
    (tmp_path / "scheme.yaml").write_text(yaml.safe_dump({"defaults": {"epochs": 1}, "stages": stages}))
    keys = {"scheme": tmp_path / "scheme.yaml", "foundation": tiny_vit_directory, "foundation_views": 16}
    train(data=remove_blue_labels("photos/train"), shots=4, **keys, **{"labeller.steps": 60})
    trainer = trainers["adapt"]
    assert [record.annotated.tolist() for record in trainer.loader.streams["unlabelled"]] == [[False, True]] * 5
    assert trainer.criterion.completer.image_indices.tolist() == [0, 1, 2, 3]
