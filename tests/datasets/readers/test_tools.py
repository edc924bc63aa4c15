"""What labelling tools and renderers write: each file is read as its tool means it, or refused by name."""

import io

import numpy as np
import pytest

from yolonsa import YolonsaError
from yolonsa.constants import IGNORE

CRATE = [(0, 16, 12, 48, 36)]
IMAGE = {"photos/a.jpg": None}


def create_voc(size=(64, 48), box=(17, 13, 48, 36), extra=""):
    sides = "".join(
        f"<{side}>{value}</{side}>" for side, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    size = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{size}<object><name>crate</name><bndbox>{sides}</bndbox>{extra}</object></annotation>"


@pytest.mark.parametrize(
    ("json_file", "image", "file_name"),
    [
        ("result.json", "images/a.jpg", "..\\..\\media\\upload\\4\\a.jpg"),
        ("labels.json", "data/a.jpg", "a.jpg"),
        ("annotations/default.json", "images/monday/a.jpg", "a.jpg"),
    ],
)
def test_coco_file_is_recognised_by_content(read_boxes, create_coco, json_file, image, file_name):
    files = {f"photos/{image}": None, f"photos/{json_file}": create_coco(file_name), "photos/camera.json": {"fx": 1}}
    assert read_boxes(files) == {f"photos/{image}": CRATE}


@pytest.mark.parametrize("path", ["photos", "photos/val"])
def test_coco_files_of_splits_with_equal_image_names(read_boxes, create_coco, path):
    files = {"photos/train/0.jpg": None, "photos/annotations/train.json": create_coco("0.jpg", category_id=2)}
    files |= {"photos/val/0.jpg": None, "photos/annotations/instances_valid.json": create_coco("0.jpg")}
    assert read_boxes(files, path)["photos/val/0.jpg"] == CRATE


@pytest.mark.parametrize(
    ("images", "names", "message"),
    [
        (["a.jpg", "images/a.jpg"], ["a.jpg"], "names an image that may be"),
        (["cam0/a.jpg", "cam1/a.jpg"], ["a.jpg"], "names an image that may be"),
        (["a.jpg"], ["cam0/a.jpg", "cam1/a.jpg"], "both resolve to"),
        (["a.jpg", "b.jpg"], ["x.jpg", "y.jpg"], "match no image"),
    ],
)
def test_coco_paths_without_one_meaning_raise(read_boxes, create_coco, images, names, message):
    with pytest.raises(YolonsaError, match=message):
        read_boxes({f"photos/{image}": None for image in images} | {"photos/x.json": create_coco(*names)})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"categories": [(1, "crate.002"), (1, "crate"), (1, "crate.001")]}, CRATE),
        ({"categories": [(1, "crate.004")]}, CRATE),
        ({"category_id": 1.0, "image_id": "0"}, CRATE),
        ({"iscrowd": 1, "attributes": {"occluded": False}}, CRATE),
        ({"iscrowd": 1}, [(IGNORE, 16, 12, 48, 36)]),
        ({"attributes": {"rotation": 90.0}}, [(0, 20, 8, 44, 40)]),
        ({"attributes": {"rotation": 30}}, [pytest.approx((0, 12.14, 5.61, 51.86, 42.39), abs=0.01)]),
        ({"size": (48, 64)}, CRATE),
    ],
)
def test_coco_variants(read_boxes, create_coco, keys, expected):
    assert read_boxes(IMAGE | {"photos/x.json": create_coco("a.jpg", **keys)}) == {"photos/a.jpg": expected}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"categories": [(1, "crate"), (1, "drum")]}, "category id 1 is both 'crate' and 'drum'"),
        ({"bbox": [16, 12, 32, 24, 0.5]}, "rotated bbox"),
        ({"angle": 20}, "angle=20 is not supported"),
        ({"bbox": [0.25, 0.25, 0.5, 0.5]}, "look like fractions"),
        ({"bbox": [16, 12, 48, 36], "area": 768}, "is two corners"),
        ({"image_id": 9}, "no annotation's image_id"),
    ],
)
def test_unsupported_coco_is_refused(read_boxes, create_coco, keys, message):
    with pytest.raises(YolonsaError, match=message):
        read_boxes(IMAGE | {"photos/x.json": create_coco("a.jpg", **keys)})


def test_coco_image_id_used_twice_raises(read_boxes, create_coco):
    coco = create_coco("a.jpg", "b.jpg")
    coco["images"][1]["id"] = 0
    with pytest.raises(YolonsaError, match=r"image id 0 is both a\.jpg and b\.jpg"):
        read_boxes(IMAGE | {"photos/b.jpg": None, "photos/x.json": coco})


@pytest.mark.parametrize(
    ("size", "box", "reason"),
    [
        ((48, 64), (17, 13, 48, 36), "wrong stated sizes"),
        ((32, 24), (17, 13, 48, 36), "wrong stated sizes"),
        ((128, 96), (33, 25, 96, 72), "scaled from their stated size"),
        ((128, 48), (33, 13, 96, 36), "scaled from their stated size"),
    ],
)
def test_stated_size_is_resolved_by_boxes(read_boxes, load_target, size, box, reason):
    assert read_boxes(IMAGE | {"photos/a.xml": create_voc(size, box)}) == {"photos/a.jpg": CRATE}
    assert [count for note, count in load_target({}).target.read_split("train").notes.items() if reason in note] == [1]


@pytest.mark.parametrize(("size", "box"), [((48, 64), (1, 1, 40, 60)), ((100, 48), (17, 13, 48, 36))])
def test_stated_size_that_boxes_do_not_settle_raises(read_boxes, size, box):
    with pytest.raises(YolonsaError, match=f"states a size of {size[0]} x {size[1]}, but its image is 64 x 48"):
        read_boxes(IMAGE | {"photos/a.xml": create_voc(size, box)})


def test_voc_rotation_is_enclosed_or_refused(read_boxes):
    rotation = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    assert read_boxes(IMAGE | {"photos/a.xml": create_voc(extra=rotation)}) == {"photos/a.jpg": [(0, 20, 8, 44, 40)]}
    with pytest.raises(YolonsaError, match="rotated boxes in <robndbox>"):
        read_boxes({"photos/a.xml": create_voc(extra="<robndbox><angle>1</angle></robndbox>")})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("45", "Rotation angles"),
        ("-0.3", "Rotation angles"),
        ("0", "Rotation angles"),
        ("0.9 1", "track ids"),
        ("0.7 0.7 2 0 0 0", "keypoints"),
        ("0.7 0.7 0.75 0.65", "keypoints"),
    ],
)
def test_extra_yolo_columns_are_refused(read_boxes, columns, message):
    with pytest.raises(YolonsaError, match=message):
        read_boxes(IMAGE | {"photos/a.txt": f"0 0.7 0.7 0.2 0.2 {columns}"})


def test_labelme_circles_groups_and_points(read_boxes):
    shapes = [
        {"label": "drum", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "crate", "shape_type": "polygon", "group_id": 1, "points": [[16, 12], [20, 12], [20, 20]]},
        {"label": "crate", "shape_type": "polygon", "group_id": 1, "points": [[40, 30], [48, 30], [48, 36]]},
    ]
    assert read_boxes(IMAGE | {"photos/a.json": {"shapes": shapes}}) == {"photos/a.jpg": [(1, 15, 15, 25, 25), *CRATE]}
    with pytest.raises(YolonsaError, match="shape 1 is a point"):
        read_boxes({"photos/a.json": {"shapes": [{"label": "drum", "shape_type": "point", "points": [[1, 1]]}]}})


@pytest.mark.parametrize("has_paths", [True, False])
def test_replicator_hierarchy_occlusion_and_inclusive_corners(read_boxes, has_paths):
    prims = {
        "/Stack": (0, 0, 0, 19, 29, -1),
        "/Stack/Drum1": (1, 0, 0, 19, 9, 0.1),
        "/Stack/Drum2": (1, 0, 10, 19, 19, 0.95),
        "/X/Ref": (2, 40, 40, 63, 47, -1),
        "/X/Ref/Body": (2, 40, 40, 63, 47, 0.2),
        "/Speck": (2, 30, 30, 30, 30, 0),
    }
    dtype = [(name, "i4") for name in ("semanticId", "x_min", "y_min", "x_max", "y_max")] + [("occlusionRatio", "f4")]
    np.save(table := io.BytesIO(), np.array(list(prims.values()), dtype))
    prefix, classes = "photos/bounding_box_2d_tight", ["crate", "drum,crate", "drum"]
    files = {"photos/rgb_0.png": None, f"{prefix}_0.npy": table.getvalue()}
    files[f"{prefix}_labels_0.json"] = {index: {"class": name} for index, name in enumerate(classes)}
    expected = [(0, 0, 0, 20, 30), (1, 0, 0, 20, 10), (IGNORE, 0, 10, 20, 20), (1, 40, 40, 64, 48), (1, 30, 30, 31, 31)]
    files |= {f"{prefix}_prim_paths_0.json": list(prims)} if has_paths else {}
    assert read_boxes(files) == {"photos/rgb_0.png": expected}


@pytest.mark.parametrize("label_format", ["auto", "kitti", "replicator"])
def test_replicator_kitti_writer(read_boxes, label_format):
    rows = "crate 0 0 0 16 12 48 36 0 0 0 0 0 0 0\ndrum 0 2 0 1 1 9 9 0 0 0 0 0 0 0\n"
    files = {f"photos/Camera/{name}/0.png": None for name in ("rgb", "semantic")}
    files |= {"photos/Camera/object_detection/0.txt": rows, "photos/data.yaml": f"format: {label_format}"}
    assert read_boxes(files) == {"photos/Camera/rgb/0.png": [*CRATE, (IGNORE, 1, 1, 9, 9)]}


def test_bop_ids_follow_names_in_either_label_file(read_boxes, create_coco):
    files = {f"photos/{scene}/{kind}/000000.png": None for scene in "ab" for kind in ("rgb", "depth")}
    files["photos/a/scene_gt_coco.json"] = create_coco("rgb/000000.png", categories=[(1, "1")])
    files["photos/b/scene_gt.json"] = {"0": [{"obj_id": 2}, {"obj_id": 1}]}
    boxes = [{"bbox_visib": [16, 12, 32, 24], "visib_fract": 1}, {"bbox_visib": [-1] * 4, "visib_fract": 0}]
    assert read_boxes(files | {"photos/b/scene_gt_info.json": {"0": boxes}}) == {
        "photos/a/rgb/000000.png": CRATE,
        "photos/b/rgb/000000.png": [(1, 16, 12, 48, 36)],
    }


def test_unity_solo_with_snake_case_keys_and_occlusion(read_boxes):
    values = [
        {"label_name": "crate", "origin": [16, 12], "dimension": [32, 24]},
        {"instanceId": 2, "labelName": "drum", "origin": [1, 1], "dimension": [8, 8]},
    ]
    annotations = [{"@type": "solo.BoundingBox2DAnnotation", "values": values}]
    frame = {
        "captures": [{"@type": "solo.RGBCamera", "filename": "a.jpg", "annotations": annotations}],
        "metrics": [{"@type": "solo.OcclusionMetric", "values": [{"instanceId": 2, "percentVisible": 0.02}]}],
    }
    assert read_boxes(IMAGE | {"photos/step0.frame_data.json": frame}) == {
        "photos/a.jpg": [*CRATE, (IGNORE, 1, 1, 9, 9)]
    }


def test_unity_captures_before_solo(read_boxes):
    annotations = [
        {"filename": "Segmentation1/a.png", "values": None},
        {"values": [{"label_name": "drum", "size": [1, 1, 1]}]},
        {"values": [{"label_name": "crate", "x": 16, "y": 12, "width": 32, "height": 24}]},
    ]
    captures = {"captures": [{"filename": "RGB1/rgb_2.png", "annotations": annotations}]}
    files = {"photos/RGB1/rgb_2.png": None, "photos/Dataset1/captures_000.json": captures}
    assert read_boxes(files) == {"photos/RGB1/rgb_2.png": CRATE}


@pytest.mark.parametrize(
    ("images", "labels"), [("100k", "100k"), ("images/100k", "labels/100k"), ("images/100k", "100k")]
)
def test_bdd100k_with_one_file_per_image(read_boxes, images, labels):
    objects = [{"category": "crate", "box2d": {"x1": 16, "y1": 12, "x2": 48, "y2": 36}}, {"category": "lane/road curb"}]
    files = {"photos/data.yaml": "names: [crate]\ntarget: {format: bdd100k, train: train, only: {timeofday: daytime}}"}
    for time in ("daytime", "night"):
        frame = {"name": time, "frames": [{"objects": objects}], "attributes": {"timeofday": time}}
        files |= {f"photos/{images}/train/{time}.jpg": None, f"photos/{labels}/train/{time}.json": frame}
    assert read_boxes(files) == {f"photos/{images}/train/daytime.jpg": CRATE}
