"""Pinned revisions, the cache, and errors of hub models. The download function is a mock."""

import shutil

import pytest
import timm
from huggingface_hub import constants
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.torch import load_file, save_file

from yolonsa import YolonsaError
from yolonsa.detectors import backbones, hub
from yolonsa.detectors.architectures.foundation import FoundationEncoder
from yolonsa.detectors.backbones import MOBILENET, Backbone
from yolonsa.engine.labellers import foundation_features

FILE_NAME = "model.safetensors"


@pytest.fixture(autouse=True)
def requested_revisions(monkeypatch, tmp_path):
    """An empty cache and a hub that is unreachable."""
    revisions = []

    def fail_download(repository, name, revision=None):
        revisions.append(revision)
        raise OSError("No connection") from TimeoutError("proxy timed out")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "hf_hub_download", fail_download)
    return revisions


def create_cached_file(cache_directory, revision):
    """Return the path of a cached file that the main branch points to."""
    directory = cache_directory / f"models--{MOBILENET.replace('/', '--')}"
    for path, content in (("refs/main", revision), (f"snapshots/{revision}/{FILE_NAME}", "")):
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(content)
    return directory / path


def test_every_default_model_is_pinned():
    assert hub.REVISIONS.keys() >= {
        *backbones.LAYERS,
        foundation_features.DINOV2_SMALL,
        foundation_features.DINOV2_BASE,
    }


def test_the_cached_pinned_revision_is_preferred_and_needs_no_request(tmp_path, requested_revisions):
    pinned = create_cached_file(tmp_path, hub.REVISIONS[MOBILENET])
    create_cached_file(tmp_path, "0" * 40)
    assert hub.fetch_hub_file(MOBILENET, FILE_NAME) == pinned
    assert not requested_revisions


def test_another_cached_revision_is_used_offline(tmp_path, requested_revisions):
    cached = create_cached_file(tmp_path, "0" * 40)
    assert hub.fetch_hub_file(MOBILENET, FILE_NAME) == cached
    assert requested_revisions == [hub.REVISIONS[MOBILENET]]


def test_a_mirror_without_the_revision_serves_its_main_branch(monkeypatch):
    def download_main(repository, name, revision=None):
        if revision:
            raise RevisionNotFoundError.__new__(RevisionNotFoundError)
        return "main-file"

    monkeypatch.setattr(hub, "hf_hub_download", download_main)
    assert hub.fetch_hub_file(MOBILENET, FILE_NAME).name == "main-file"


def test_a_failed_dinov2_download_gives_the_cause_and_the_alternatives():
    with pytest.raises(YolonsaError, match=r"No connection.*proxy timed out.*foundation=.*scheme=nsa"):
        FoundationEncoder(foundation_features.DINOV2_SMALL)


def test_a_missing_backbone_tensor_is_an_error_but_a_missing_counter_is_not(tmp_path):
    path = create_cached_file(tmp_path, hub.REVISIONS[MOBILENET])
    with pytest.raises(YolonsaError, match="is corrupt"):
        Backbone(MOBILENET, {8: 48}, True)
    state = timm.create_model("mobilenetv3_small_100").state_dict()
    del state["bn1.num_batches_tracked"]
    save_file(state, path)
    assert next(Backbone(MOBILENET, {8: 48}, True).parameters()).equal(state["conv_stem.weight"])
    del state["bn1.running_var"]
    save_file(state, path)
    with pytest.raises(YolonsaError, match=r"lack the tensor 'bn1\.running_var'"):
        Backbone(MOBILENET, {8: 48}, True)


def test_a_missing_encoder_tensor_is_an_error(tiny_vit_directory, tmp_path):
    directory = shutil.copytree(tiny_vit_directory, tmp_path / "vit")
    state = load_file(tiny_vit_directory / FILE_NAME)
    del state["norm.weight"]
    save_file(state, directory / FILE_NAME)
    with pytest.raises(YolonsaError, match=r"norm\.weight"):
        FoundationEncoder(str(directory))
