import configparser
import struct

import numpy as np
import pytest
import torch

from yolonsa.detectors import zoo
from yolonsa.detectors.architectures import yolov4
from yolonsa.detectors.architectures.darknet import write_darknet
from yolonsa.errors import YolonsaError


def create_random_yolov4(names):
    detector = zoo.build_model("yolov4", names, False)
    for tensor in detector.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1)
    return detector


def have_equal_weights(actual, expected):
    return all(map(torch.equal, actual.state_dict().values(), expected.state_dict().values(), strict=True))


def test_layer_sizes_match_the_published_file_sizes():
    value_counts, channels = [], []
    for layer_type, options in yolov4.build_sections(80):
        in_channels = sum(channels[n] for n in options.get("layers", [-1])) if channels else 3
        channels.append(options.get("filters", in_channels))
        values_per_filter = in_channels * options.get("size", 0) ** 2 + (4 if "batch_normalize" in options else 1)
        value_counts.append(values_per_filter * channels[-1] if layer_type == "convolutional" else 0)
    assert len(value_counts) == 162
    assert 20 + 4 * sum(value_counts) == 257_717_640
    assert 20 + 4 * sum(value_counts[:137]) == 170_038_676


@pytest.mark.usefixtures("reduced_architectures")
class TestFiles:
    @pytest.fixture
    def detector(self):
        return create_random_yolov4(["car", "bus"])

    @pytest.fixture
    def path(self, detector, tmp_path):
        write_darknet(detector, tmp_path / "yolov4.weights", 100)
        return tmp_path / "yolov4.weights"

    def test_a_file_starts_with_the_first_layer_in_darknets_order(self, detector, path):
        convolution, norm, _ = detector.layers[0]
        first = torch.cat([norm.bias, norm.weight, norm.running_mean, norm.running_var, convolution.weight.flatten()])
        assert struct.unpack("<3iq", path.read_bytes()[:20]) == (0, 2, 5, 0)
        assert np.fromfile(path, "<f4", len(first), offset=20).tolist() == first.tolist()

    def test_cfg_has_the_input_size_and_class_count(self, path):
        cfg = configparser.ConfigParser(strict=False)  # of repeated sections, the last wins
        cfg.read(path.with_suffix(".cfg"))
        assert (cfg["net"]["width"], cfg["convolutional"]["filters"]) == ("128", "21")
        assert (cfg["yolo"]["classes"], cfg["yolo"]["mask"], cfg["yolo"]["scale_x_y"]) == ("2", "6,7,8", "1.05")

    def test_a_bare_name_reads_the_working_directory(self, detector, path, monkeypatch):
        monkeypatch.chdir(path.parent)
        assert have_equal_weights(zoo.build_model("yolov4", detector.names, True), detector)
        path.unlink()
        with pytest.raises(YolonsaError, match=r"yolov4\.conv\.137.*pretrained=False"):
            zoo.build_model("yolov4", detector.names, True)

    def test_old_header_and_names_with_bom_and_crlf_are_read(self, detector, path):
        path.write_bytes(struct.pack("<4i", 0, 1, 0, 9) + path.read_bytes()[20:])
        path.with_suffix(".names").write_bytes(b"\xef\xbb\xbfCar \r\n\r\nbus\r\n")
        assert have_equal_weights(zoo.build_model(str(path), detector.names, True), detector)

    def test_80_classes_without_a_names_file_use_coco_names(self, path):
        coco = create_random_yolov4([str(n) for n in range(80)])
        write_darknet(coco, path, 64)
        path.with_suffix(".names").unlink()
        expected = coco.layers[138].weight.view(3, 85, -1)
        actual = zoo.build_model(str(path), ["helmet", "car", "person"], True).layers[138].weight.view(3, 8, -1)
        assert torch.equal(actual[:, [0, 1, 2, 3, 4, 6, 7]], expected[:, [0, 1, 2, 3, 4, 7, 5]])
        assert actual[:, 5].min() < 0  # newly initialised, as every stored weight is positive

    def test_conv_137_loads_the_layers_before_the_first_head(self, detector, path):
        count = sum(t.numel() for t in detector.layers[:137].state_dict().values() if t.is_floating_point())
        headless_path = path.with_name("yolov4.conv.137")
        headless_path.write_bytes(path.read_bytes()[: 20 + 4 * count])
        loaded = zoo.build_model(str(headless_path), ["helmet"], True)
        assert zoo.is_zoo_model(str(headless_path))
        assert have_equal_weights(loaded.layers[:137], detector.layers[:137])
        assert not have_equal_weights(loaded.layers[137], detector.layers[137])

    @pytest.mark.parametrize("length", [0, 7, 20, 5000, -4, -1])
    def test_a_truncated_file_is_refused(self, path, length):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(YolonsaError, match="truncated or is not YOLOv4"):
            zoo.build_model(str(path), ["car", "bus"], True)

    def test_errors_name_their_cause(self, path):
        path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", float("nan")))
        with pytest.raises(YolonsaError, match="non-finite values"):
            zoo.build_model(str(path), ["car"], True)
        path.with_suffix(".names").write_text("car\n")
        with pytest.raises(YolonsaError, match=r"has 2 classes .* lists 1"):
            zoo.build_model(str(path), ["car"], True)
        path.with_suffix(".names").unlink()
        with pytest.raises(YolonsaError, match="does not name its 2 classes"):
            zoo.build_model(str(path), ["car"], True)
        with pytest.raises(YolonsaError, match="no Darknet weights file"):
            zoo.build_model(str(path.with_stem("absent")), ["car"], True)
        with pytest.raises(YolonsaError, match="only for yolov4"):
            write_darknet(zoo.build_model("faster-rcnn-mobilenet", ["car"], False), path, 64)
