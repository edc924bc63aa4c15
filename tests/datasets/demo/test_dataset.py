from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from yolonsa import files
from yolonsa.datasets.data_file import load_data
from yolonsa.datasets.demo import dataset
from yolonsa.datasets.splits.selection import select_splits

pytestmark = pytest.mark.usefixtures("isolated_cache")


def test_scenes_are_seeded_and_domains_differ():
    (first, labels), (again, same), (other, _) = (dataset.draw_scene(seed, False) for seed in "aab")
    assert np.array_equal(first, again) and labels == same and not np.array_equal(first, other)
    day, dusk = (np.mean([dataset.draw_scene(str(seed), dusk)[0] for seed in range(8)]) for dusk in (False, True))
    assert day > dusk + 40


def test_every_class_is_drawn_and_equipment_is_inside_person_box(tmp_path):
    data = load_data(str(dataset.draw_dataset(tmp_path, 30, 2, 3, 0)))
    splits = select_splits(data, {"source", "labelled"})
    records = splits.streams["source"] + splits.streams["labelled"]
    assert data.drawn and len(records) == 33
    assert {index for record in records for index in record.classes} == set(range(7))
    for record in records:
        people = record.boxes[record.classes == data.names.index("person")]
        for box in record.boxes:
            assert ((people[:, :2] <= box[:2] + 1e-4) & (people[:, 2:] >= box[2:] - 1e-4)).all(1).any()


def test_builtin_demo_is_drawn_once_and_redrawn_after_interruption(tmp_path, write_file, monkeypatch):
    text = (
        files.find_config_file("data", "demo").read_text().replace("1000", "4").replace("120", "2").replace("100", "2")
    )
    file, drawn, draw_scene = str(write_file(tmp_path / "small.yaml", text)), [], dataset.draw_scene

    def draw_and_count(seed, is_dusk):
        drawn.append(seed)
        if len(drawn) == 3:
            raise KeyboardInterrupt
        return draw_scene(seed, is_dusk)

    monkeypatch.setattr(dataset, "draw_scene", draw_and_count)
    with pytest.raises(KeyboardInterrupt):
        load_data(file)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(load_data, [file, file]))
    assert len(drawn) == 3 + 10
    assert all(
        data.drawn and data.names == dataset.CLASS_NAMES and len(data.target.read_split("val").labelled) == 2
        for data in results
    )
