"""The built wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yolonsa

ROOT = Path(__file__).parents[1]
USAGE_SCRIPT = """
import yolonsa
from yolonsa import cli, files
paths = files.find_config_file("data", "vwppe.yaml"), files.find_config_file("scheme", "ycsvr")
print(yolonsa.__file__, *paths, sep="\\n")
assert cli.main(["train", "data=vwppe.yaml", "scheme=ycsvr"]) == 1
yolonsa.train(data=sys.argv[1], scheme="ycsvr", model="yolo-mnv3s.yaml", imgsz=64, batch=2, steps=1, amp=False)
"""


def test_the_wheel_contains_every_file_and_trains_offline_outside_the_checkout(
    block_dataset, tmp_path, network_blocker_code
):
    source, site, working_directory = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    destinations = {"yolonsa": "yolonsa", "cfg": "yolonsa/cfg", "data": "yolonsa/data"}
    for name in destinations:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    # A new subpackage must ship without an edit to pyproject.toml.
    (source / "yolonsa/engine/unlisted").mkdir()
    (source / "yolonsa/engine/unlisted/__init__.py").touch()
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    for name, destination in destinations.items():
        expected = [site / destination / path.relative_to(source / name) for path in (source / name).rglob("*.*")]
        assert [path for path in expected if not path.exists()] == []
    assert (site / "bin/yolonsa").is_file()
    assert (site / f"yolonsa-{yolonsa.__version__}.dist-info").is_dir()

    working_directory.mkdir()
    command, environment = (
        [sys.executable, "-c", network_blocker_code + USAGE_SCRIPT, block_dataset / "data.yaml"],
        os.environ | {"PYTHONPATH": str(site)},
    )
    result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(Path(line).is_relative_to(site) for line in result.stdout.splitlines()[:3])
    assert "Get VW-PPE" in result.stderr and "tried the network" not in result.stdout
    assert "<html" in (working_directory / "runs/train/report.html").read_text()
