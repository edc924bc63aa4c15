import errno
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from yolonsa import YolonsaError
from yolonsa.files import (
    check_output_outside_dataset,
    create_unique_directory,
    find_config_file,
    list_builtin_configs,
    read_yaml,
    write_atomically,
    write_text,
)


def test_local_file_takes_precedence_over_builtin_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        find_config_file("data", "vwppe.yaml")
        == find_config_file("data", "VWPPE")
        == list_builtin_configs("data")["vwppe"]
    )
    (tmp_path / "vwppe.yaml").touch()
    assert find_config_file("data", "vwppe.yaml") == tmp_path.resolve() / "vwppe.yaml"


def test_missing_path_suggests_a_sibling_instead_of_resolving_to_a_builtin(tmp_path):
    (tmp_path / "demos.yaml").touch()
    with pytest.raises(YolonsaError, match=r"Did you mean '.*demos\.yaml'"):
        find_config_file("data", tmp_path / "demo.yaml")


@pytest.mark.parametrize("content", [b"", b"- a\n", b"a: [1\n", b"a: \xff\n", b"a: !!python/name:os.getcwd\n"])
def test_invalid_yaml_raises_one_line_error(content, tmp_path):
    (tmp_path / "custom.yaml").write_bytes(content)
    with pytest.raises(YolonsaError, match=r"^[^\n]*custom\.yaml[^\n]*$"):
        read_yaml(tmp_path / "custom.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_accepts_crlf_and_byte_order_marks(encoding, tmp_path):
    (tmp_path / "custom.yaml").write_bytes("name: blé\r\nsteps: 3\r\n".encode(encoding))
    assert read_yaml(tmp_path / "custom.yaml") == {"name": "blé", "steps": 3}


def test_concurrent_callers_get_distinct_directories(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        names = {
            directory.name for directory in pool.map(create_unique_directory, [tmp_path / "runs"] * 8, ["train"] * 8)
        }
    assert names == {"train", *(f"train{number}" for number in range(2, 9))}


def test_output_inside_image_directory_is_rejected(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "link").symlink_to("photos")
    images = [str(tmp_path / "photos" / "a.jpg")]
    for project in ("photos", "photos/runs", "link/runs"):
        with pytest.raises(YolonsaError, match="project="):
            check_output_outside_dataset(tmp_path / project, images)
    check_output_outside_dataset(tmp_path / "photos-runs", images)


def test_failed_write_keeps_previous_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "new" / "metrics.json"
    write_text(path, "blé\n")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert path.read_bytes() == "blé\n".encode()
    assert list(path.parent.iterdir()) == [path]


def test_full_disk_during_torch_save_raises_os_error(tmp_path):
    class FullDisk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space"), write_atomically(tmp_path / "best.pt"):
        torch.serialization.save(torch.ones(1000), FullDisk())
