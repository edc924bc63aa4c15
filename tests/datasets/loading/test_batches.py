from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from yolonsa import YolonsaError
from yolonsa.boxes import PADDING
from yolonsa.constants import PAD_VALUE
from yolonsa.datasets.io.images import read_image
from yolonsa.datasets.loading.batches import BatchLoader, compute_batch_shape, sample_indices
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly

SHAPES = [(120, 192), (192, 120), (160, 160), (20, 32)]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Image n is of one grey, 10 n, but for a red box of class n."""
    directory, records = tmp_path_factory.mktemp("images"), []
    for index, (height, width) in enumerate(SHAPES * 2):
        image = np.full((height, width, 3), 10 * index, np.uint8)
        image[height // 4 : height // 2, width // 2 :] = (0, 0, 255)
        cv2.imwrite(str(directory / f"{index}.png"), image)
        records.append(Record(str(directory / f"{index}.png"), np.float32([[0.5, 0.25, 1, 0.5]]), np.int16([index])))
    return records


@pytest.fixture
def loader(records):
    with closing(ImageCache(1)) as cache:
        streams = {"source": records[:5], "labelled": records[5:]}
        yield BatchLoader(streams, {"source": 3, "labelled": 1}, 96, (64, 96), cache, seed=1)


def list_tensors(batch):
    return [batch.images, batch.sizes, batch.boxes.xyxy, batch.boxes.classes, batch.boxes.scores]


def list_classes(batch):
    return batch.boxes.classes[:, 0].tolist()


def test_batch_depends_only_on_seed_and_step(loader):
    streamed = list(loader.iterate_batches(0, 12))
    with closing(ImageCache(0)) as uncached:
        alone = [replace(loader, cache=uncached).get_batch(step) for step in range(11, -1, -1)][::-1]
    for others in (alone, streamed[:7] + list(loader.iterate_batches(7, 12))):
        torch.testing.assert_close(list(map(list_tensors, others)), list(map(list_tensors, streamed)), atol=0, rtol=0)
    assert list(map(list_classes, replace(loader, seed=2).iterate_batches(0, 12))) != list(map(list_classes, streamed))
    assert not list(loader.iterate_batches(3, 3))


def test_each_epoch_is_a_permutation(loader):
    drawn = np.array([list_classes(batch) for batch in loader.iterate_batches(0, 15)])
    source, labelled = drawn[:, :3].reshape(-1, 5), drawn[:, 3].reshape(-1, 3)
    assert (np.sort(source) == range(5)).all() and (np.sort(labelled) == range(5, 8)).all()
    assert len(np.unique(source, axis=0)) > 1
    assert sample_indices("source", 50, 0, 0, 50) != sample_indices("labelled", 50, 0, 0, 50)


def test_ranks_partition_one_order(loader):
    ranks = [replace(loader, rank=rank, world_size=2) for rank in range(2)]
    assert [list_classes(rank.get_batch(step)) for step in range(3) for rank in ranks] == list(
        map(list_classes, loader.iterate_batches(0, 6))
    )


def test_any_aspect_ratio_fits_batch_shape_with_boxes(loader, records):
    batch = loader.load_records(records[:4])
    assert batch.sizes.tolist() == [[96, 60], [40, 64], [64, 64], [96, 60]]
    for index, (image, (width, height)) in enumerate(zip(batch.images, batch.sizes.int(), strict=True)):
        assert (image[height:] == PAD_VALUE).all() and (image[:, width:] == PAD_VALUE).all()
        assert (image[height - 1, width - 1] == 10 * index).all()
        rows, columns = (image[..., 0] > 140).nonzero().T
        red = [columns.min().item(), rows.min().item(), columns.max().item() + 1, rows.max().item() + 1]
        assert batch.boxes.xyxy[index, 0].tolist() == pytest.approx(red, abs=0.6)


def test_unlabelled_records_are_padding_and_scores_are_kept(loader, records):
    photo, predicted = Record.create_unlabelled(records[0].image), replace(records[1], scores=np.float32([0.25]))
    assert loader.load_records([photo, photo]).boxes.classes.tolist() == [[PADDING]] * 2
    boxes = loader.load_records([photo, predicted, records[2]]).boxes
    assert boxes.scores[boxes.objects].tolist() == [0.25, 1]


def test_batch_shape_follows_90th_percentile(records):
    wide, tall = records[:2]
    assert compute_batch_shape([[wide]], 256, 32) == compute_batch_shape([[wide] * 30 + [tall]], 256, 32) == (160, 256)
    assert compute_batch_shape([[wide] * 30, [tall] * 30], 256, 32) == (256, 256)


def test_sample_evenly_has_no_duplicates():
    assert (sample_evenly(range(100), 4), sample_evenly(range(3), 9), sample_evenly([], 9)) == (
        [0, 25, 50, 75],
        [0, 1, 2],
        [],
    )


def test_cache_decodes_once_within_capacity(records, monkeypatch):
    decoded = []
    monkeypatch.setattr(
        "yolonsa.datasets.loading.image_cache.read_image",
        lambda *args, **keys: decoded.append(args) or read_image(*args, **keys),
    )
    with closing(ImageCache(1.5 * 60 * 96 * 3 / 2**30)) as cache:
        first, _, again, _ = (cache.read(records[index].image, 96, (64, 96)) for index in (0, 4, 0, 4))
    assert np.array_equal(first, again)
    assert [path for path, _ in decoded] == [records[index].image for index in (0, 4, 4)]


def test_batch_carries_annotated_masks(loader, records):
    partial = replace(records[1], annotated=np.array([True, False]))
    assert loader.load_records(records[:2]).boxes.annotated is None
    batch = loader.load_records([records[0], partial]).to(torch.device("cpu"))
    assert batch.boxes.annotated[:, 0].tolist() == [[True, True], [True, False]]


def test_damaged_image_is_replaced_and_named_once(loader, records, tmp_path, caplog):
    damaged = replace(records[0], image=str(tmp_path / "a.png"))
    (tmp_path / "a.png").write_bytes(Path(records[0].image).read_bytes()[:-40])
    loader = replace(loader, streams={"source": [damaged, records[1]]}, stream_batch_sizes={"source": 2})
    assert [list_classes(batch) for batch in loader.iterate_batches(0, 3)] == [[1, 1]] * 3
    assert list_classes(loader.load_records([damaged, records[1]])) == [PADDING, 1]
    assert list(loader.cache.damaged) == [damaged.image]
    assert [damaged.image in message for message in caplog.messages] == [True]
    with pytest.raises(YolonsaError, match="consecutive source images became unreadable"):
        replace(loader, streams={"source": [damaged]}).get_batch(0)
