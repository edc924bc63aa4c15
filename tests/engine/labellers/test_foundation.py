"""The foundation labeller, on a tiny ViT with random weights, and its cache of features."""

import json
import os
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision.ops import box_iou

import yolonsa
from yolonsa.boxes import Boxes
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.io.bit_depth import DeepImagePath
from yolonsa.datasets.records import Record
from yolonsa.detectors.architectures.foundation import FoundationEncoder
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.labellers import feature_cache, foundation
from yolonsa.engine.labellers.feature_cache import FeatureBatch, FeatureCache, FeatureLoader
from yolonsa.engine.labellers.protocol import PseudoLabels

SCHEME = """
stages:
  - {name: labeller, trains: labeller, streams: {source: 1, unlabelled: 1}, steps: 1, lr0: 0.01, mosaic: 0, scale: 0.2,
     hsv_h: 0, hsv_s: 0, hsv_v: 0, foundation_views: 64}
  - {name: adapt, streams: {unlabelled: 1}, labels: labeller, steps: 1}
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"


@pytest.fixture
def train(short_run_keys, stub_report, tiny_vit_directory, tmp_path, monkeypatch):
    """A function that returns a run's result, and the pseudo-labelled records of its last stage."""
    (tmp_path / "scheme.yaml").write_text(SCHEME)
    to_records = PseudoLabels.to_records

    def run_training(**keys):
        labels = [[]]
        monkeypatch.setattr(PseudoLabels, "to_records", lambda self: labels.append(to_records(self)) or labels[-1])
        defaults = {
            "scheme": tmp_path / "scheme.yaml",
            "foundation": tiny_vit_directory,
            "project": tmp_path / "runs",
            "shots": 0,
        }
        return yolonsa.train(**short_run_keys | defaults | keys), labels[-1]

    return run_training


def create_chunk(index):
    """Four images of 64 KiB each, whose features and class equal their index."""
    indices = torch.arange(4) + 4 * index
    boxes = Boxes(torch.zeros(4, 1, 4), indices[:, None], torch.ones(4, 1))
    return FeatureBatch(indices.half()[:, None, None, None].repeat(1, 32, 32, 32), boxes)


def test_cache_evicts_least_recently_used_files(cache_directory):
    cache, encoded = FeatureCache(2**-10), []
    for index in (0, 1, 2, 0, 3, 0, 4, 5, 0, 1):
        for path in cache_directory.iterdir():
            os.utime(path, (path.stat().st_mtime - 10,) * 2)  # some file systems count whole seconds
        actual = cache.load_or_compute(["key", index], lambda index=index: encoded.append(index) or create_chunk(index))
        assert torch.equal(actual.features, create_chunk(index).features)
        assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= 2**20
    assert encoded == [0, 1, 2, 3, 4, 5, 1]


@pytest.mark.parametrize("kept_bytes", [0, 1000, None], ids=["empty", "truncated", "evicted"])
def test_cache_recomputes_an_unreadable_file(cache_directory, kept_bytes):
    FeatureCache(1).load_or_compute("key", lambda: create_chunk(0))
    [path] = cache_directory.iterdir()
    path.unlink() if kept_bytes is None else os.truncate(path, kept_bytes)
    for compute in (lambda: create_chunk(1), pytest.fail):
        assert torch.equal(FeatureCache(1).load_or_compute("key", compute).features, create_chunk(1).features)


def test_cache_survives_eviction_between_write_and_read(cache_directory, monkeypatch):
    def evict_and_update_time(path, utime=os.utime):
        path.unlink(missing_ok=True)
        utime(path)

    monkeypatch.setattr(os, "utime", evict_and_update_time)
    actual = FeatureCache(1).load_or_compute("key", lambda: create_chunk(1))
    assert torch.equal(actual.features, create_chunk(1).features) and not any(cache_directory.iterdir())


def test_cache_deletes_only_stale_partial_files(cache_directory):
    cache_directory.mkdir(parents=True)
    for name in (".stale.pt.1.partial", ".active.pt.2.partial"):
        (cache_directory / name).touch()
    os.utime(cache_directory / ".stale.pt.1.partial", (0, 0))
    FeatureCache(1)
    assert [path.name for path in cache_directory.iterdir()] == [".active.pt.2.partial"]


def test_cache_does_not_store_an_invalid_result(cache_directory):
    actual = FeatureCache(1).load_or_compute("key", lambda: create_chunk(1), is_valid=lambda: False)
    assert torch.equal(actual.features, create_chunk(1).features) and not any(cache_directory.iterdir())


def test_stored_labels_keep_the_intensity_ranges_of_their_images(tmp_path):
    ranges = {"grey": [7800.0, 8200.0]}
    labels = PseudoLabels.from_records([Record.create_without_predictions(DeepImagePath.create("a.png", ranges))])
    torch.save(labels.state_dict(), tmp_path / "labels.pt")
    [record] = PseudoLabels.from_state_dict(torch.load(tmp_path / "labels.pt", weights_only=True)).to_records()
    assert (record.image, record.image.ranges) == ("a.png", ranges)


def test_cache_misses_after_algorithm_version_change(monkeypatch):
    cache = FeatureCache(1)
    cache.load_or_compute("key", lambda: create_chunk(0))
    monkeypatch.setattr(feature_cache, "ALGORITHM_VERSION", feature_cache.ALGORITHM_VERSION + 1)
    assert torch.equal(cache.load_or_compute("key", lambda: create_chunk(1)).features, create_chunk(1).features)


def test_vit_is_loaded_once_per_run(train, monkeypatch):
    names, initialise = [], FoundationEncoder.__init__
    monkeypatch.setattr(FoundationEncoder, "__init__", lambda self, name: names.append(name) or initialise(self, name))
    train(foundation_views=8, **{"adapt.labels": "both"})
    assert len(names) == 1


def test_feature_batches_depend_on_seed_and_step():
    loader = FeatureLoader([create_chunk(index) for index in range(3)], {"views": 6}, 0)
    sampled_indices = [batch.boxes.classes[:, 0].tolist() for batch in loader.iterate_batches(0, 4)]
    assert sorted(sampled_indices[0] + sampled_indices[1]) == list(range(12))
    assert [batch.features[:, 0, 0, 0].tolist() for batch in loader.iterate_batches(1, 4)] == sampled_indices[1:]


def test_encoder_loads_directory_weights_and_accepts_any_size(tiny_vit_directory):
    torch.manual_seed(0)
    model, encoder = timm.create_model("test_vit").eval(), FoundationEncoder(str(tiny_vit_directory))
    images = torch.rand(2, 3, 160, 160)
    mean, deviation = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    torch.testing.assert_close(
        encoder(images).flatten(2).mT, model.forward_features((images - mean) / deviation)[:, 1:]
    )
    assert encoder(images[..., :64, :96]).shape == (
        2,
        encoder.channels,
        64 // encoder.patch_size,
        96 // encoder.patch_size,
    )


def test_vit_with_jax_origin_loads_from_safetensors(tmp_path):
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model_config = {"architecture": "vit_tiny_patch16_224", "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(model_config))
    assert torch.equal(FoundationEncoder(str(tmp_path)).vit.pos_embed, model.pos_embed)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", None),
        ("config.json", '{"model_type": "dinov2"}'),
        ("config.json", '{"architecture": "test_resnet"}'),
        ("config.json", '{"architecture": "test_vit"}'),
        ("config.json", "<html>"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1"),
    ],
)
def test_invalid_vit_directory_is_named(name, content, tiny_vit_directory, tmp_path):
    directory = shutil.copytree(tiny_vit_directory, tmp_path / "custom_vit")
    (directory / name).write_text(content) if content else (directory / name).unlink()
    with pytest.raises(yolonsa.YolonsaError, match="custom_vit"):
        FoundationEncoder(str(directory))


def test_labeller_detects_objects_in_images_of_any_aspect_ratio(train, block_dataset):
    _, labels = train(**{"labeller.steps": 60, "labeller.batch": 8})
    true_records = load_data(str(block_dataset / "data.yaml"), None, None).target.read_split("train").records
    assert [record.image for record in labels] == [record.image for record in true_records]
    overlaps = []
    for actual, expected in zip(labels, true_records, strict=True):
        for class_index, box in zip(expected.classes, expected.boxes, strict=True):
            best = actual.boxes[np.argmax(actual.scores * (actual.classes == class_index))]
            overlaps.append(box_iou(torch.tensor(best)[None], torch.tensor(box)[None]).item())
    assert np.mean(overlaps) > 0.6


def test_second_run_reads_cache_and_gives_same_labels(train, cache_directory, monkeypatch):
    passes, forward = [], FoundationEncoder.forward
    monkeypatch.setattr(FoundationEncoder, "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    keys = {"labeller.steps": 30, "foundation_views": 16}
    _, cold = train(**keys)
    cold_passes, cache_files = len(passes), set(cache_directory.iterdir())
    _, warm = train(**keys)
    planning, batches_of_views, batches_of_photos = 2, 2, 2
    assert (cold_passes, len(passes) - cold_passes) == (planning + batches_of_views + batches_of_photos, planning)
    sizes = sorted(path.stat().st_size for path in cache_files)
    assert len(sizes) == 9 + batches_of_views and sizes[8] < sizes[9] / 2  # a photo's file holds that photo alone
    assert sum(len(record.scores) for record in cold) > 0
    assert all(np.array_equal(a.scores, b.scores) for a, b in zip(cold, warm, strict=True))


def test_views_are_encoded_again_only_when_they_would_differ(train, cache_directory):
    def count_files_after_run(**keys):
        train(foundation_views=8, **keys)
        return len(list(cache_directory.iterdir()))

    first = count_files_after_run()
    assert count_files_after_run(optimizer="Muon", foundation_rescore=False, hid_colour=0, lrf=0.5) == first
    assert count_files_after_run(relight=1) == first + 1


def test_feature_cache_stays_within_foundation_gb(train, cache_directory):
    _, labels = train(steps=1, foundation_views=800, foundation_gb=2**-13)
    assert len(labels) == 9
    assert 0 < sum(path.stat().st_size for path in cache_directory.iterdir()) <= 2**17


@pytest.mark.parametrize(("scenario", "image_count"), [("no labels", 9), ("shots", 6), ("a model and photos", 0)])
def test_auto_scheme_end_to_end(scenario, image_count, train, block_dataset, block_weights, tmp_path):
    image_directory = shutil.copytree(block_dataset / "photos" / "train" / "images", tmp_path / "photos")
    keys = {
        "no labels": {},
        "shots": {"shots": 3},
        "a model and photos": {"data": None, "target": image_directory, "shots": None},
    }[scenario]
    result, labels = train(scheme="auto", model=block_weights, steps=2, batch=4, foundation_views=16, **keys)
    assert len(labels) == image_count
    assert ("labeller" in [stage.name for stage in result.stages]) == bool(image_count)
    assert {stage.steps for stage in result.stages if stage is not result.start} == {2}
    assert any(("went from" if image_count else "cannot be measured") in note for note in result.notes)
    initial, final = (load_detector(path)[0] for path in (block_weights, result.weights))
    assert final.state_dict().keys() == initial.state_dict().keys()
    assert all(tensor.isfinite().all() for tensor in final.state_dict().values())
    assert not all(
        map(torch.equal, initial.parts()["neck"][0].parameters(), final.parts()["neck"][0].parameters(), strict=True)
    )


def test_refinement_adds_objects_missed_by_head(train, block_dataset, block_weights):
    true_records = load_data(str(block_dataset / "data.yaml"), None, None).target.read_split("train").records

    def compute_recall(labels):
        photos = train(model=block_weights, foundation_views=8, **{"adapt.labels": labels})[1]
        overlaps = [
            box_iou(torch.tensor(expected.boxes), torch.tensor(actual.boxes[actual.scores > 0.1])) > 0.5
            for actual, expected in zip(photos, true_records, strict=True)
        ]
        return torch.cat([overlap.any(1) for overlap in overlaps]).float().mean()

    assert compute_recall("labeller") < 0.2 < 0.6 < compute_recall("both")


@pytest.mark.parametrize(("shots", "raw_weight"), [(0, 0), (3, 3 / 50)])
def test_labelled_target_objects_reduce_rescoring_weight(shots, raw_weight, train, monkeypatch):
    monkeypatch.setattr(foundation, "rescore_by_similarity", lambda scores, *_: torch.zeros_like(scores))
    keys = {"scheme": "auto", "shots": shots, "steps": 1, "labeller.steps": 30, "foundation_views": 16}
    raw_scores, rescored = (
        np.concatenate([record.scores for record in train(**keys, foundation_rescore=rescore)[1]])
        for rescore in (False, True)
    )
    assert raw_scores.sum() > 0
    assert rescored == pytest.approx(raw_weight * raw_scores, rel=1e-4)
