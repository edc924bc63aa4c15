import shutil
from dataclasses import replace

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou
from ultralytics import YOLO

import yolonsa
from yolonsa.config import PredictConfig
from yolonsa.detectors.loading import load_detector
from yolonsa.engine.acceleration import devices
from yolonsa.engine.predict import predict
from yolonsa.errors import YolonsaError


@pytest.fixture
def run_predict(block_weights, tmp_path):
    return lambda source, **overrides: predict(
        PredictConfig(model=block_weights, source=source, **{"project": tmp_path / "runs", "conf": 0.5} | overrides)
    )


def create_scene(left=20):
    image = np.full((120, 192, 3), 125, np.uint8)
    image[30:84, left : left + 54] = (230, 30, 30)
    return image


def compute_iou(first, second):
    return float(box_iou(torch.tensor([first]), torch.tensor([second])))


def test_writes_images_labels_and_detections(run_predict, tmp_path):
    Image.fromarray(create_scene()).save(tmp_path / "café.png")
    result = run_predict(tmp_path / "café.png", save_txt=True)
    [prediction] = result
    assert (prediction.names, prediction.width, prediction.height, result.counts) == (["red"], 192, 120, {"red": 1})
    assert compute_iou(prediction.boxes[0], [20, 30, 74, 84]) > 0.8
    row = np.loadtxt(result.folder / "labels/café.txt")
    assert row == pytest.approx([0, 47 / 192, 57 / 120, 54 / 192, 54 / 120], abs=0.04)
    annotated = np.asarray(Image.open(result.folder / "café.jpg"))
    assert annotated[60, 47] == pytest.approx([230, 30, 30], abs=8)
    assert np.abs(annotated.astype(int) - create_scene()).max() > 60
    assert run_predict(tmp_path / "café.png").folder.name == "predict2"


def test_exif_orientation_is_applied(run_predict, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(create_scene())).save(tmp_path / "a.jpg", exif=exif)
    for save in (True, False):
        [prediction] = run_predict(tmp_path / "a.jpg", save=save)
        assert prediction.width == 192 and compute_iou(prediction.boxes[0], [20, 30, 74, 84]) > 0.8


def test_detections_match_ultralytics(run_predict, block_dataset, block_weights, monkeypatch):
    monkeypatch.setattr(devices, "get_half_dtype", lambda device: None)
    file = block_dataset / "photos/val/images/2.png"  # square, so that the padding is identical
    [actual] = run_predict(file, save=False)
    expected = YOLO(block_weights).predict(file, conf=0.5, iou=0.6, verbose=False)[0].boxes
    assert len(actual.boxes) == len(expected) == 2
    assert box_iou(torch.tensor(actual.boxes), expected.xyxy).amax(1).min() > 0.93
    assert actual.scores == pytest.approx(expected.conf.tolist(), abs=0.05)


def test_equal_stems_do_not_collide_and_unreadable_files_are_skipped(run_predict, tmp_path):
    for name in ["a.jpg", "a.png", "A.bmp", "a_png.jpg", "sub/a.jpg"]:
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        Image.fromarray(create_scene()).save(tmp_path / "in" / name)
    (tmp_path / "in/truncated.jpg").write_bytes((tmp_path / "in/a.jpg").read_bytes()[:-200])
    (tmp_path / "in/broken.mp4").write_bytes(b"no video")
    result = run_predict(tmp_path / "in", save_txt=True)
    assert result.images == 5 and len(result.skipped) == 2
    for pattern in ("*.jpg", "*.txt"):
        assert len({str(path).casefold() for path in result.folder.rglob(pattern)}) == 5


def test_video_keeps_frame_order_and_frame_rate(run_predict, tmp_path):
    writer = cv2.VideoWriter(str(tmp_path / "site.AVI"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (192, 120))
    for frame in range(21):
        writer.write(create_scene(6 * frame)[..., ::-1])
    writer.release()
    result = run_predict(tmp_path / "site.AVI", batch=4, save_txt=True)
    assert [prediction.frame for prediction in result] == list(range(21))
    assert [prediction.boxes[0][0] for prediction in result] == pytest.approx(range(0, 126, 6), abs=6)
    assert len(list(result.folder.rglob("*.txt"))) == 21
    video = cv2.VideoCapture(str(result.folder / "site.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (21, 12)
    assert video.read()[1][60, 30] == pytest.approx([30, 30, 230], abs=15)
    strided = run_predict(tmp_path / "site.AVI", vid_stride=4)
    assert [prediction.frame for prediction in strided] == list(range(0, 21, 4)) and not strided.skipped
    assert [prediction.boxes[0][0] for prediction in strided] == pytest.approx(range(0, 126, 24), abs=6)
    video = cv2.VideoCapture(str(strided.folder / "site.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (6, 3)


def test_never_writes_inside_the_source(run_predict, block_dataset, tmp_path):
    source = shutil.copytree(block_dataset / "photos/val/images", tmp_path / "in")
    (tmp_path / "link").symlink_to(source)
    before = sorted(source.iterdir())
    for overrides in [
        {"project": source / "runs"},
        {"project": tmp_path / "link"},
        {"project": tmp_path, "name": "in/x"},
    ]:
        with pytest.raises(YolonsaError, match="inside source"):
            run_predict(source, **overrides)
    assert run_predict(source, project=tmp_path, name="in").folder.name == "in2"
    assert sorted(source.iterdir()) == before


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.jpg", "does not exist"), ("a.txt", "no supported file"), ("a.jpg", "not a readable")],
)
def test_unusable_source_raises_and_leaves_no_directory(run_predict, tmp_path, name, message):
    (tmp_path / "a.txt").touch()
    (tmp_path / "a.jpg").touch()
    with pytest.raises(YolonsaError, match=message):
        run_predict(tmp_path / name)
    assert not list(tmp_path.glob("runs/*"))


def test_heic_is_read_and_unused_files_are_counted(run_predict, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "in").mkdir()
    pillow_heif.from_pillow(Image.fromarray(create_scene())).save(tmp_path / "in/a.HEIC")
    for name in ("b.CR2", "c.cr2", "notes.txt"):
        (tmp_path / "in" / name).touch()
    shutil.copytree(run_predict(tmp_path / "in").folder, tmp_path / "in/earlier")
    [prediction] = run_predict(tmp_path / "in")
    assert compute_iou(prediction.boxes[0], [20, 30, 74, 84]) > 0.8
    assert "Not read: 3 files of other types (.cr2 2, .txt 1)." in caplog.messages
    assert "earlier: it is the output of an earlier command" in caplog.text


def test_intensity_range_of_training_is_stored_and_applied(
    short_run_keys, block_weights, block_dataset, stub_report, tmp_path
):
    (tmp_path / "site").mkdir()
    for path in block_dataset.glob("photos/train/images/*"):
        cv2.imwrite(str(tmp_path / "site" / path.name), cv2.imread(str(path)).astype(np.uint16) * 256)
    cv2.imwrite(str(tmp_path / "dark.png"), create_scene()[..., ::-1].astype(np.uint16) * 16)  # alone, it has 12 bits
    keys = {"model": block_weights, "target": tmp_path / "site", "scheme": "source", "steps": 1, "project": tmp_path}
    weights = yolonsa.train(**short_run_keys | keys).weights
    for model in (weights, yolonsa.export(model=weights).path, block_weights):
        result = yolonsa.predict(model=model, source=tmp_path / "dark.png", conf=1, project=tmp_path)
        expected_level = 125 if model == block_weights else 8
        assert cv2.imread(str(result.folder / "dark.jpg"))[5, 150] == pytest.approx([expected_level] * 3, abs=2)


def create_two_class_scene():
    image = create_scene()
    image[40:94, 120:174] = (30, 30, 230)
    return image


def test_glob_list_and_text_file_keep_their_order(run_predict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["in/a.png", "in/b [1].png", "in/sub/a.png"]
    (tmp_path / "in/sub").mkdir(parents=True)
    for name, image in zip(names, [create_scene(), np.rot90(create_scene()), create_scene()], strict=True):
        Image.fromarray(image).save(name)
    (tmp_path / "in/list.txt").write_text(f'sub/a.png\r\n\r\n"{tmp_path}/in/b [1].png"\r\nin/a.png\r\n', "utf-16")
    for source, indices in [
        ("in/*.png", [0, 1]),
        ("in/b [1].png", [1]),
        ([names[2], tmp_path / names[1], names[0], names[2]], [2, 1, 0, 2]),
        ("[in/sub, in/a.png]", [2, 0]),
        ("in/list.txt", [2, 1, 0]),
        ("**/*.*g", [0, 1, 2]),  # excludes the annotated images of the earlier calls
    ]:
        result = run_predict(source)
        assert [prediction.file for prediction in result] == [str(tmp_path / names[index]) for index in indices]
        assert len(list(result.folder.rglob("*.jpg"))) == len(set(indices))
    (tmp_path / "in/list.txt").write_text("a.png\nmissing.png\n")
    with pytest.raises(YolonsaError, match=r"list\.txt:2: missing\.png does not exist"):
        run_predict("in/list.txt")


def test_memory_images_equal_files_and_write_nothing(block_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rgb, exif = create_scene(), Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(rgb)).save("a.png", exif=exif)
    bgr, predictor = rgb[..., ::-1], yolonsa.Predictor(block_weights, conf=0.5, batch=1)
    [expected] = predictor("a.png")
    images = [bgr, np.dstack([bgr, bgr[..., :1]]), bgr.astype(np.uint16) * 257, bgr / 255, np.stack([bgr, bgr])]
    with Image.open("a.png") as rotated:
        predictions = list(predictor([*images, Image.fromarray(rgb).convert("RGBA"), rotated]))
    assert [replace(prediction, file=expected.file) for prediction in predictions] == [expected] * 8
    assert expected.names == ["red"] and next(iter(predictor(rgb))).names == ["blé"]
    assert [prediction.width for prediction in predictor([rgb[..., 0], Image.new("I;16", (70, 90))])] == [192, 70]
    assert yolonsa.predict(model=block_weights, source=bgr).folder is None
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"] and (rgb == create_scene()).all()
    saved = predictor(bgr, save=True, save_txt=True)
    assert (saved.folder / "image0.jpg").is_file() and (saved.folder / "labels/image0.txt").is_file()
    assert [prediction.boxes for prediction in saved] == [expected.boxes]


def test_conf_by_class_and_classes(block_weights, tmp_path):
    detector, imgsz = load_detector(block_weights)
    detector.thresholds = {"red": 1.0, "blé": 0.5}
    detector.save(tmp_path / "best.pt", imgsz)
    predictor, image = yolonsa.Predictor(tmp_path / "best.pt", conf=0.5), Image.fromarray(create_two_class_scene())
    (tmp_path / "best.pt").unlink()  # the calls do not load it again
    assert predictor(image).counts == {"red": 1, "blé": 1} and predictor.thresholds == detector.thresholds
    for keys in [{"conf": "auto"}, {"conf": {0: 1, "BLÉ": 0.5}}, {"conf": "blé:0.5,1"}, {"classes": "[1]"}]:
        assert predictor(image, max_det=1, **keys).counts == {"blé": 1}
    assert predictor(image, classes=["red"], max_det=1).counts == {"red": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"conf": "auto"}, "this model has none"),
        ({"conf": "rde:0.3"}, "Did you mean 'red'"),
        ({"conf": "red:30"}, "from 0 to 1"),
        ({"classes": 2}, "indices are 0 to 1"),
        ({"imgsz": 128}, "fixed when the model is loaded"),
        ({"source": np.zeros((3, 64, 64), np.uint8)}, r"shape \(3, 64, 64\)"),
        ({"source": torch.zeros(64, 64, 3)}, "does not accept a Tensor"),
        ({"source": []}, "no supported file"),
    ],
)
def test_invalid_predictor_arguments_raise(block_weights, keys, message):
    with pytest.raises(YolonsaError, match=message):
        yolonsa.Predictor(block_weights)(**{"source": create_scene()} | keys)


def test_trained_weights_store_thresholds_of_target_val(short_run_keys, block_weights, stub_report, tmp_path):
    keys = short_run_keys | {"model": block_weights, "scheme": "source", "steps": 1, "project": tmp_path}
    run = yolonsa.train(**keys)
    expected = {name: row.operating_point.conf for name, row in run.stages[-1].target.classes.items()}
    assert yolonsa.Predictor(run.weights).thresholds == expected
    (tmp_path / "site").mkdir()
    Image.fromarray(create_scene()).save(tmp_path / "site/a.png")
    unlabelled_run = yolonsa.train(**keys | {"model": run.weights, "target": tmp_path / "site"})
    assert yolonsa.Predictor(unlabelled_run.weights).thresholds == {}
