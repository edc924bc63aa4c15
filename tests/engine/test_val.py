import pytest

from yolonsa.config import ValConfig
from yolonsa.engine.val import val
from yolonsa.errors import YolonsaError
from yolonsa.evaluation.thresholds import OperatingPoint
from yolonsa.terminal import log_to_console


def test_scores_both_domains_with_classes_matched_by_name(block_dataset, block_weights, capsys):
    with log_to_console():
        result = val(ValConfig(model=block_weights, data=block_dataset / "data.yaml", metric="voc"))
    for score in (result.source, result.target):
        assert score.ap50 > 95 and score.images == 9
        assert {name: row.boxes for name, row in score.classes.items()} == {"red": 9, "blé": 9}
    output = capsys.readouterr().out
    assert "Target: 9 images, VOC all-point AP" in output and "at conf" in output


def test_target_without_source_is_evaluated(block_dataset, block_weights, tmp_path):
    (tmp_path / "real.yaml").write_text(f"path: {block_dataset / 'photos'}\nval: val/images\nnames: [other, red]\n")
    result = val(ValConfig(model=block_weights, target=tmp_path / "real.yaml"))
    assert result.source is None and list(result.target.classes) == ["red"] and result.target.ap50 > 95
    assert any("other 9" in note for note in result.notes)


def test_unlabelled_images_raise(block_dataset, block_weights, tmp_path):
    (tmp_path / "a.png").write_bytes((block_dataset / "photos/val/images/0.png").read_bytes())
    with pytest.raises(YolonsaError, match="No val image"):
        val(ValConfig(model=block_weights, target=tmp_path))


@pytest.mark.parametrize("name", ["best.onnx", "best.pt"])
def test_missing_or_damaged_model_raises(block_dataset, tmp_path, name):
    config = ValConfig(model=tmp_path / name, data=block_dataset / "data.yaml")
    with pytest.raises(YolonsaError, match="There is no"):
        val(config)
    (tmp_path / name).write_bytes(b"not a model")
    with pytest.raises(YolonsaError, match="damaged"):
        val(config)


def test_directory_is_scored_whole_and_split_selects_another(block_dataset, block_weights):
    result = val(ValConfig(model=block_weights, data=block_dataset / "data.yaml", target=block_dataset / "photos/val"))
    assert result.target.images == 9
    result = val(ValConfig(model=block_weights, data=block_dataset / "data.yaml", split="train"))
    assert result.target.images == len(list((block_dataset / "photos/train/labels").glob("*.txt")))
    with pytest.raises(YolonsaError, match="split=test needs test:"):
        val(ValConfig(model=block_weights, data=block_dataset / "data.yaml", split="test"))


def test_conf_sets_operating_point_of_each_class(block_dataset, block_weights, capsys):
    keys = {"model": block_weights, "target": block_dataset / "photos/val", "data": block_dataset / "data.yaml"}
    with log_to_console():
        best = val(ValConfig(**keys)).target
    output = capsys.readouterr().out
    assert "precision   recall" in output and f"threshold is conf={best.shared_operating_point.conf}:" in output
    suggested = val(ValConfig(**keys, conf=best.suggest_thresholds(["red", "blé"]))).target
    assert suggested.operating_point == best.operating_point and best.operating_point.f1 > 90
    score = val(ValConfig(**keys, conf="RED:1,0.3")).target
    assert score.classes["red"].operating_point == OperatingPoint(1, 0, 0, 0) and score.classes["red"].ap50 == 0
    assert (score.classes["blé"].operating_point.conf, score.operating_point.recall) == (0.3, 50)


def test_classes_and_single_cls(block_dataset, block_weights, tmp_path):
    keys = {"model": block_weights, "data": block_dataset / "data.yaml"}
    for classes in ("1", ["Blé"]):
        score = val(ValConfig(**keys, classes=classes)).target
        assert list(score.classes) == ["blé"] and score.ap50 > 95
    assert val(ValConfig(**keys, classes=0, single_cls=True)).target.classes["item"].boxes == 9
    (tmp_path / "real.yaml").write_text(f"path: {block_dataset / 'photos'}\nval: val/images\nnames: [cat, dog]\n")
    score = val(ValConfig(model=block_weights, target=tmp_path / "real.yaml", single_cls=True)).target
    assert score.classes["item"].boxes == 18 and score.ap50 > 95
