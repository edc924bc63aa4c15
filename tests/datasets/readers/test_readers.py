"""Every format, written from the same boxes and read back."""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from yolonsa import YolonsaError
from yolonsa.constants import IGNORE
from yolonsa.datasets.data_file import load_data

pytestmark = pytest.mark.usefixtures("isolated_cache")
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

DATASET_CLASSES = ["bus", "person", "car"]  # the dataset's classes; the data file keeps two, in another order
WIDTH, HEIGHT = 64, 48
REPLICATOR_DTYPE = [("semanticId", "u4"), ("x_min", "i4"), ("y_min", "i4"), ("x_max", "i4"), ("y_max", "i4")]

# A writer takes boxes (class, left, top, right, bottom, crowd) and gives the image, the label files and the entry.


def yolo(boxes):
    rows = [
        f"{c} {(a + x) / 2 / WIDTH} {(b + y) / 2 / HEIGHT} {(x - a) / WIDTH} {(y - b) / HEIGHT}\n"
        for c, a, b, x, y, _ in boxes
    ]
    return (
        "images/train/a.png",
        {"labels/train/a.txt": "".join(rows), "classes.txt": "\n".join(DATASET_CLASSES)},
        "images/train",
    )


def voc(boxes):
    objects = [
        f"<object><name>{DATASET_CLASSES[c]}</name><difficult>{int(crowd)}</difficult><bndbox><xmin>{a + 1}</xmin>"
        f"<ymin>{b + 1}</ymin><xmax>{x}</xmax><ymax>{y}</ymax></bndbox></object>\n"
        for c, a, b, x, y, crowd in boxes
    ]
    text = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{''.join(objects)}</annotation>"
    return "JPEGImages/a.png", {"Annotations/a.xml": text, "ImageSets/Main/train.txt": "a\n"}, "train"


def coco(boxes):
    content = {
        "images": [{"id": 7, "file_name": "a.png", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 10 * index + 1, "name": name} for index, name in enumerate(DATASET_CLASSES)],
        "annotations": [
            {"id": n, "image_id": 7, "category_id": 10 * c + 1, "bbox": [a, b, x - a, y - b], "iscrowd": int(crowd)}
            for n, (c, a, b, x, y, crowd) in enumerate(boxes)
        ],
    }
    file = "annotations/instances_train2017.json"
    return "train2017/a.png", {file: json.dumps(content)}, file


def cityscapes(boxes):
    mask = np.full((HEIGHT, WIDTH), 7, np.uint16)
    for index, (c, a, b, x, y, crowd) in enumerate(boxes):
        mask[b:y, a:x] = [28, 24, 26][c] if crowd else [28, 24, 26][c] * 1000 + index
    files = {"gtFine/train/ulm/ulm_1_2_gtFine_instanceIds.png": cv2.imencode(".png", mask)[1].tobytes()}
    return "leftImg8bit/train/ulm/ulm_1_2_leftImg8bit.png", files, "train"


def kitti(boxes):
    rows = [
        f"{DATASET_CLASSES[c].title()} 0.00 0 -1.5 {a} {b} {x} {y} 1 1 1 0 0 9 -1.5\n" for c, a, b, x, y, _ in boxes
    ]
    return "training/image_2/000001.png", {"training/label_2/000001.txt": "".join(rows)}, "training"


def bdd100k(boxes):
    labels = [
        {
            "category": DATASET_CLASSES[c].replace("person", "pedestrian"),
            "attributes": {"crowd": crowd},
            "box2d": {"x1": a, "x2": x, "y1": b, "y2": y},
        }
        for c, a, b, x, y, crowd in boxes
    ]
    frames = [{"name": "a.png", "labels": [*labels, {"category": "lane", "poly2d": []}] if labels else None}]
    return "images/100k/train/a.png", {"labels/det_20/det_train.json": json.dumps(frames)}, "train"


def solo(boxes):
    kind = "type.unity.com/unity.solo."
    values = [
        {"labelName": DATASET_CLASSES[c], "origin": [a, b], "dimension": [x - a, y - b]} for c, a, b, x, y, _ in boxes
    ]
    annotations = [
        {"@type": kind + "SemanticSegmentationAnnotation", "filename": "step0.camera.semantic segmentation.png"},
        {"@type": kind + "BoundingBox2DAnnotation"} | ({"values": values} if values else {}),
    ]
    capture = {"@type": kind + "RGBCamera", "filename": "step0.camera.png", "dimension": [WIDTH, HEIGHT]}
    files = {
        "sequence.0/step0.frame_data.json": json.dumps({"captures": [capture | {"annotations": annotations}]}),
        "sequence.0/step0.camera.semantic segmentation.png": "",
    }
    return "sequence.0/step0.camera.png", files, "."


def replicator(boxes):
    with tempfile.TemporaryFile() as file:
        np.save(file, np.array([(c, a, b, x - 1, y - 1) for c, a, b, x, y, _ in boxes], REPLICATOR_DTYPE))
        file.seek(0)
        files = {
            "bounding_box_2d_tight_0003.npy": file.read(),
            "bounding_box_2d_tight_labels_0003.json": json.dumps(
                {n: {"class": name} for n, name in enumerate(DATASET_CLASSES)}
            ),
            "normals_0003.png": "",
        }
    return "rgb_0003.png", files, "."


def labelme(boxes):
    shapes = [
        {"label": DATASET_CLASSES[c], "points": [[x, b], [a, y]], "shape_type": "rectangle"}
        for c, a, b, x, y, _ in boxes
    ]
    return "a.png", {"a.json": json.dumps({"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH})}, "."


def bop(boxes):
    info = [
        {"bbox_obj": [0, 0, 99, 99], "bbox_visib": [a, b, x - a, y - b], "visib_fract": 0.05 if hidden else 0.5}
        for _, a, b, x, y, hidden in boxes
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate(DATASET_CLASSES, 1)]
    files = {
        "scene_gt_info.json": json.dumps({"7": info}),
        "scene_gt.json": json.dumps({"7": [{"obj_id": box[0] + 1} for box in boxes]}),
        "scene_gt_coco.json": json.dumps({"categories": categories}),
        "mask_visib/000007_000000.png": "",
        "depth/000007.png": "",
    }
    scene = "train_pbr/000001"
    return f"{scene}/rgb/000007.png", {f"{scene}/{name}": text for name, text in files.items()}, "train_pbr"


WRITERS = [yolo, voc, coco, cityscapes, kitti, bdd100k, solo, replicator, labelme, bop]
WITH_CROWDS = [voc, coco, cityscapes, bdd100k, bop]
SINGLE_BOX = [(2, 16, 12, 48, 36, False)]


@st.composite
def generate_boxes(draw):
    """Boxes in separate columns, so that a mask shows each whole, and at most one crowd."""
    boxes, crowd = [], draw(st.integers(0, 5))
    for column in sorted(draw(st.sets(st.integers(0, 3)))):
        left, right = sorted(draw(st.sets(st.integers(16 * column, 16 * column + 16), min_size=2, max_size=2)))
        top, bottom = sorted(draw(st.sets(st.integers(0, HEIGHT), min_size=2, max_size=2)))
        boxes.append((draw(st.integers(0, 2)), left, top, right, bottom, column == crowd))
    return boxes


@pytest.fixture
def build_domain(tmp_path, write_image, write_file):
    def write(writer, boxes, edit=lambda files: files, **keys):
        directory = Path(tempfile.mkdtemp(dir=tmp_path))
        image, files, entry = writer(boxes)
        write_image(directory / image)
        for name, content in edit(files).items():
            write_file(directory / name, content)
        config = {"format": writer.__name__, "train": entry} | keys
        file = write_file(directory / "data.yaml", yaml.safe_dump({"names": ["Car", "person"], "source": config}))
        return load_data(str(file)).source

    return write


def get_pixel_boxes(record):
    pixels = (record.boxes * (WIDTH, HEIGHT, WIDTH, HEIGHT)).round(3).tolist()
    return sorted((*box, index) for box, index in zip(pixels, record.classes.tolist(), strict=True))


def create_replacer(old, new):
    return lambda files: {name: text.replace(old, new) for name, text in files.items()}


@pytest.mark.parametrize("writer", WRITERS)
@seeded
@given(boxes=generate_boxes())
def test_boxes_round_trip(build_domain, writer, boxes):
    split = build_domain(writer, boxes).read_split("train", problems=[])
    expected = [(*box, IGNORE if crowd and writer in WITH_CROWDS else 2 - c) for c, *box, crowd in boxes if c]
    (record,) = split.labelled
    assert get_pixel_boxes(record) == sorted(expected)
    hidden_count = split.notes.pop("mostly hidden objects made ignore regions", 0)
    assert hidden_count == sum(box[5] and writer is bop for box in boxes)
    assert split.notes.total() == len(boxes) - len(expected)
    region_classes = [] if record.region_classes is None else record.region_classes[record.classes == IGNORE].tolist()
    assert region_classes == [2 - c for c, *_, crowd in boxes if c and crowd and writer in WITH_CROWDS]


@pytest.mark.parametrize("writer", [writer for writer in WRITERS if writer not in (cityscapes, bdd100k)])
def test_target_directory_format_is_recognised_by_content(build_domain, writer):
    root = build_domain(writer, SINGLE_BOX).reader.root
    (root / "data.yaml").unlink()
    (record,) = load_data(None, str(root), names=["car", "person"]).target.read_split("train").records
    assert get_pixel_boxes(record) == [(16, 12, 48, 36, 0)]


@pytest.mark.parametrize("writer", WRITERS)
@seeded
@given(position=st.floats(0, 1), removed=st.integers(0, 9), junk=st.sampled_from([b"", b"-", b"9e999", b"\xff", b"[]"]))
def test_corrupted_file_gives_valid_boxes_or_single_line_error(build_domain, writer, position, removed, junk):
    def damage(files):
        name, content = next(iter(files.items()))
        content = content if isinstance(content, bytes) else content.encode()
        start = int(position * len(content))
        return files | {name: content[:start] + junk + content[start + removed :]}

    try:
        records = build_domain(writer, SINGLE_BOX, damage).read_split("train").records
    except YolonsaError as error:
        assert "\n" not in str(error)
    else:
        assert all(0 <= a < x <= 1 and 0 <= b < y <= 1 for record in records for a, b, x, y in record.boxes)


@pytest.mark.parametrize("writer", [yolo, voc, coco, kitti, bdd100k, solo, labelme, bop])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_decoded(build_domain, writer, encoding):
    def resave(files):
        return {name: (text + "\n\n").replace("\n", "\r\n").encode(encoding) for name, text in files.items()}

    assert get_pixel_boxes(build_domain(writer, SINGLE_BOX, resave).read_split("train").records[0]) == [
        (16, 12, 48, 36, 0)
    ]


@pytest.mark.parametrize("writer", [yolo, voc, coco, kitti, bdd100k, solo, replicator])
def test_overhanging_box_is_clipped_and_counted(build_domain, writer):
    split = build_domain(writer, [(2, 40, 12, 70, 36, False)]).read_split("train")
    assert get_pixel_boxes(split.records[0]) == [(40, 12, 64, 36, 0)]
    assert split.notes == {"boxes clipped to the image": 1}


@pytest.mark.parametrize(
    ("writer", "old", "new", "message"),
    [
        (voc, "<xmax>48", "<xmax>NaN", r"a\.xml:2: an object needs a number"),
        (voc, "</annotation>", "", r"a\.xml:2: not a valid VOC"),
        (kitti, " 48 ", " nan ", r"000001\.txt:1: a KITTI row"),
        (coco, '"category_id": 21', '"category_id": 5', "annotation 0 of image 7: category_id 5"),
        (coco, "32, 24]", "NaN, 24]", "bbox should be four numbers"),
        (coco, "a.png", "b.png", r"cannot find its image b\.png"),
        (bdd100k, '"x2": 48', '"x2": null', r"a\.png: a label needs"),
        (solo, '"origin"', '"centre"', "box 1 needs"),
        (voc, "car", "vehicle", r"None of the source's classes \(vehicle\)"),
    ],
)
def test_invalid_label_error_names_location(build_domain, writer, old, new, message):
    with pytest.raises(YolonsaError, match=message):
        build_domain(writer, SINGLE_BOX, create_replacer(old, new)).read_split("train")


@pytest.mark.parametrize(("writer", "name"), [(kitti, "DontCare"), (bdd100k, "other vehicle"), (bdd100k, "trailer")])
def test_format_specific_ignore_classes(build_domain, writer, name):
    rename = create_replacer("Bus" if writer is kitti else "bus", name)
    (record,) = build_domain(writer, [(0, 0, 0, 8, 8, False), *SINGLE_BOX], rename).read_split("train").records
    assert get_pixel_boxes(record) == [(0, 0, 8, 8, IGNORE), (16, 12, 48, 36, 0)]


def test_non_finite_stated_size_uses_image_size(build_domain):
    (record,) = (
        build_domain(coco, SINGLE_BOX, create_replacer('"width": 64', '"width": Infinity')).read_split("train").records
    )
    assert get_pixel_boxes(record) == [(16, 12, 48, 36, 0)]


def test_ignore_key_converts_class_to_ignore_regions(build_domain):
    (record,) = build_domain(yolo, [(0, 0, 0, 8, 8, False)], ignore="Bus").read_split("train").records
    assert record.classes.tolist() == [IGNORE]


def test_boxes_on_stored_pixels_follow_exif_orientation(build_domain):
    domain, exif = build_domain(voc, [(2, 0, 0, 16, 12, False)]), Image.Exif()
    exif[274] = 6  # shown a quarter turn clockwise, so the stored top left corner is at the top right
    Image.new("RGB", (WIDTH, HEIGHT)).save(domain.list_images("train")[0], exif=exif)
    assert domain.read_split("train").records[0].boxes.tolist() == [[0.75, 0, 1, 0.25]]


def test_coco_labels_are_found_from_image_directory(build_domain):
    assert get_pixel_boxes(build_domain(coco, SINGLE_BOX, train="train2017").read_split("train").records[0]) == [
        (16, 12, 48, 36, 0)
    ]


def test_replicator_annotator_directories_and_inherited_classes(build_domain):
    def nested(boxes):
        image, files, entry = replicator(boxes)
        files["bounding_box_2d_tight_labels_0003.json"] = '{"2": {"class": "car,traffic"}}'
        return f"Camera/rgb/{image}", {f"Camera/bounding_box_2d_tight/{name}": files[name] for name in files}, entry

    assert get_pixel_boxes(build_domain(nested, SINGLE_BOX, format="replicator").read_split("train").records[0]) == [
        (16, 12, 48, 36, 0)
    ]


def test_pickled_replicator_table_is_rejected(build_domain):
    domain = build_domain(replicator, SINGLE_BOX)
    np.save(domain.reader.root / "bounding_box_2d_tight_0003.npy", np.array([{"x_min": 1}]))
    with pytest.raises(YolonsaError, match="should be a NumPy table"):
        domain.read_split("train")
