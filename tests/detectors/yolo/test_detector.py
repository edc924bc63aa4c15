"""YoloDetector against Ultralytics: the loss, checkpoint files and pretrained initialisation."""

import subprocess
import sys
from copy import deepcopy

import pytest
import requests
import torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

from yolonsa import YolonsaError
from yolonsa.boxes import PADDING, Boxes, select_top_candidates
from yolonsa.constants import IGNORE
from yolonsa.detectors import hub
from yolonsa.detectors.loading import build_detector, is_randomly_initialised, load_detector
from yolonsa.files import get_cache_directory

NAMES = ["car", "blé"]
FAMILIES = ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"]
TARGETS = Boxes(
    torch.tensor([[[8.0, 12, 40, 44], [30, 4, 90, 60], [70, 50, 75, 55]]] * 3),
    torch.tensor([[0, 1, 1], [PADDING, 0, PADDING], [PADDING] * 3]),
    torch.ones(3, 3),
)
IMAGES = torch.rand(3, 3, 64, 96, generator=torch.Generator().manual_seed(0))
ULTRALYTICS_PREDICT_SCRIPT = """
import sys
sys.modules["yolonsa"] = None
import torch
from ultralytics import YOLO

predictions = {}
for path in sys.argv[1:]:
    model = YOLO(path)
    results = model.predict(torch.load("images.pt"), conf=1e-5, iou=0.6, max_det=10, device="cpu", verbose=False)
    predictions[path] = model.names, model.overrides["imgsz"], [result.boxes.data for result in results]
torch.save(predictions, "predictions.pt")
"""


@pytest.fixture(autouse=True)
def requested_urls(monkeypatch, tmp_path):
    """Use an empty cache and make every download fail. Returns the list of requested URLs."""
    urls = []

    def fail_request(url, *_, **__):
        urls.append(url)
        raise requests.ConnectionError(f"connection refused: {url}")

    monkeypatch.setenv("YOLONSA_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(requests, "get", fail_request)
    monkeypatch.setattr("ultralytics.utils.downloads.is_online", lambda: False)
    monkeypatch.setattr(hub, "hf_hub_download", fail_request)
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    return urls


def create_detector(model):
    torch.manual_seed(0)
    return build_detector(model, NAMES, False).train()


@pytest.mark.parametrize("model", FAMILIES)
def test_loss_and_gradient_match_ultralytics_divided_by_batch_size(model):
    detector = create_detector(model)
    reference = deepcopy(detector.network)
    reference.args = get_cfg(overrides={"epochs": 3})
    criterion, objects = reference.init_criterion(), TARGETS.objects
    top_left, bottom_right = (TARGETS.xyxy[objects] / torch.tensor([96, 64] * 2)).chunk(2, 1)
    batch = {"batch_idx": objects.nonzero()[:, 0], "cls": TARGETS.classes[objects][:, None]}
    batch["bboxes"] = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 1)
    if hasattr(criterion, "update"):
        criterion.update()
    detector.set_progress(0.5)

    expected = criterion(reference(IMAGES), batch)[0] / len(IMAGES)
    actual = torch.stack(list(detector.losses(detector(IMAGES), TARGETS).values()))
    assert expected.all()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(loss.sum(), next(network.parameters()))[0]
        for loss, network in ((actual, detector), (expected, reference))
    )
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("model", ["yolo11n.yaml", "yolo26n.yaml"])
def test_cells_in_an_ignored_region_get_no_gradient_unless_on_an_object(model):
    detector = create_detector(model)
    outputs = detector(IMAGES[:1])
    boxes = Boxes(torch.tensor([[[48.0, 0, 96, 64], [64, 32, 96, 64]]]), torch.tensor([[IGNORE, 0]]), torch.ones(1, 2))
    loss, expected = sum(detector.losses(outputs, boxes).values()), torch.ones(8, 12, dtype=torch.bool)
    expected[:, 6:], expected[4:, 8:] = False, True
    logits = [tensor for name, tensor in outputs.tensors.items() if name.endswith("logits")]
    assert len(logits) == 1 + ("26" in model)
    for gradient in torch.autograd.grad(loss, logits):
        assert torch.equal(gradient[0, :, :96].view(2, 8, 12).any(0), expected)


def test_ultralytics_predicts_the_same_boxes_without_this_package(tmp_path):
    expected = {}
    for model in [*FAMILIES, "yolo-mnv3s"]:
        detector, path = create_detector(model).to(memory_format=torch.channels_last), f"{model}/best.pt"
        sum(detector.losses(detector(IMAGES), TARGETS).values()).backward()
        torch.optim.Adam(detector.parameters()).step()
        with torch.no_grad():
            for layer in detector.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.momentum = 1.0  # so that an untrained model's boxes depend on the image
            detector(torch.cat([IMAGES, torch.rand(9, 3, 64, 96)]))
            detector.eval().save(tmp_path / path, 96)
            expected[path] = select_top_candidates(detector.candidates(detector(IMAGES)), 1000)
    torch.save(IMAGES, "images.pt")
    subprocess.run([sys.executable, "-c", ULTRALYTICS_PREDICT_SCRIPT, *expected], check=True)

    actual = torch.load("predictions.pt")
    for path, boxes in expected.items():
        names, imgsz, rows = actual[path]
        assert (names, imgsz) == (dict(enumerate(NAMES)), 96)
        rows = torch.stack(rows)
        assert not torch.equal(rows[0], rows[1])
        clipped = boxes.xyxy.clamp(min=0).minimum(torch.tensor([96, 64] * 2))
        expected_rows = torch.cat([clipped, 10 * boxes.scores.log()[..., None], boxes.classes[..., None]], 2)
        rows[..., 4] = 10 * rows[..., 4].log()
        # Ultralytics keeps one class per box, so its detections are a subset with the same top-scoring box.
        distances = torch.cdist(rows.double(), expected_rows.double())
        assert max(distances.amin(2).max(), distances[:, 0, 0].max()) < 0.1, path


def test_coco_checkpoint_initialises_everything_except_class_outputs(requested_urls):
    coco = DetectionModel("yolo11n.yaml", nc=80, verbose=False)
    for tensor in coco.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    torch.save({"model": coco.half(), "ema": None, "train_args": {}}, get_cache_directory("weights") / "yolo11n.pt")

    detector, stored = build_detector("yolo11n.pt", NAMES, True), coco.float().state_dict()
    changed_names = [
        name for name, tensor in detector.network.state_dict().items() if not torch.equal(tensor, stored[name])
    ]
    assert changed_names and all(name.startswith("model.23.cv3.") for name in changed_names)
    assert detector.candidates(detector(IMAGES)).shape[1] == 4 + len(NAMES)
    assert next(detector.parameters()).requires_grad
    assert not requested_urls

    random = build_detector("yolo11n.pt", NAMES, False)
    assert not torch.equal(next(random.parameters()), next(detector.parameters()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("yolo11n.pt", "Cannot download .*yolo11n.pt.*connection refused.*pretrained=False"),
        ("yolo-mnv3s", "Cannot get .*timm/mobilenetv3.*connection refused"),
    ],
)
def test_failed_download_raises_instead_of_initialising_randomly(model, message, requested_urls):
    with pytest.raises(YolonsaError, match=message):
        build_detector(model, NAMES, True)
    assert len(requested_urls) == 1
    assert not list(get_cache_directory("weights").iterdir())


@pytest.mark.parametrize("model", ["yolo11n.yaml", "yolo-mnv3s.yaml"])
def test_yaml_model_is_randomly_initialised(model, requested_urls):
    first, second = (next(build_detector(model, NAMES, True).parameters()) for _ in range(2))
    assert is_randomly_initialised(model, True)
    assert not torch.equal(first, second)
    assert not requested_urls


def test_saved_weights_initialise_a_detector_bit_for_bit(tmp_path):
    detector = create_detector("yolo-mnv3s").eval()
    for layer in detector.parts()["backbone"][0].modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = 1e-3 / 64
    detector.save(tmp_path / "best.pt", 96)
    reloaded = build_detector("best.pt", NAMES, True).eval()
    assert [getattr(layer, "eps", 0) for layer in reloaded.modules()] == [
        getattr(layer, "eps", 0) for layer in detector.modules()
    ]
    torch.testing.assert_close(reloaded.state_dict(), detector.state_dict(), atol=0, rtol=0)


class FileCreatingPickle:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused_and_does_not_run(zipped, tmp_path):
    path, marker_path = tmp_path / "best.pt", tmp_path / "ran"
    torch.serialization.save({"model": FileCreatingPickle(marker_path)}, path, _use_new_zipfile_serialization=zipped)
    for load in (lambda: load_detector(path), lambda: build_detector(str(path), NAMES, True)):
        with pytest.raises(YolonsaError, match="could run code"):
            load()
    assert not marker_path.exists()
    torch.load(path, weights_only=False)["model"].close()
    assert marker_path.exists()


def test_code_in_a_checkpoints_architecture_does_not_run(tiny_model, tmp_path):
    detector = create_detector(str(tiny_model))
    detector.network.yaml["activation"] = "open('ran', 'w').close() or torch.nn.SiLU()"
    detector.save(tmp_path / "best.pt", 64)
    with pytest.raises(YolonsaError, match=r"best\.pt"):
        build_detector("best.pt", NAMES, True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>Not found</html>",
        b"version https://git-lfs.github.com/spec/v1\n",
        b"Not Found",
        {"0.weight": torch.ones(2)},
        [1],
    ],
    ids=["empty", "web page", "lfs pointer", "text", "state dict", "list"],
)
def test_error_names_a_file_without_a_model(content, tmp_path):
    path = tmp_path / "best.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(YolonsaError, match=r"best\.pt"):
        load_detector(path)


def test_error_names_a_truncated_file(tiny_model, tmp_path):
    path = tmp_path / "best.pt"
    create_detector(str(tiny_model)).save(path, 64)
    content = path.read_bytes()
    for length in (2, 30, 5000, len(content) - 10):
        path.write_bytes(content[:length])
        with pytest.raises(YolonsaError, match=r"best\.pt is refused"):
            load_detector(path)


@pytest.mark.parametrize("content", ["", "names: [car]", "backbone: [", "backbone: [[-1, 1, Cnov, [8]]]\nhead: []"])
def test_error_names_an_invalid_architecture_file(content, tmp_path):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(YolonsaError, match=r"mine\.yaml") as error:
        build_detector("mine.yaml", NAMES, True)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("yolo11.pt", "Did you mean 'yolo11..pt'"),
        ("yolo-mnv3", "Did you mean 'yolo-mnv3s'"),
        ("yolo1n.yaml", r"Did you mean 'yolo\w+n.yaml'"),
        ("runs/best.pt", "no weights file"),
        ("yolo11n-cls.yaml", "not a YOLO detection model"),
    ],
)
def test_error_for_an_invalid_model_suggests_an_alternative(model, message, requested_urls):
    with pytest.raises(YolonsaError, match=message):
        build_detector(model, NAMES, True)
    assert not requested_urls


@pytest.mark.parametrize("name", ["l'été/best.pt", "yolov5s.pt"])
def test_local_file_with_any_name_loads_without_a_request(name, tiny_model, tmp_path, requested_urls):
    path = tmp_path / name
    create_detector(str(tiny_model)).save(path, 64)
    assert load_detector(path)[0].names == NAMES
    assert not requested_urls
