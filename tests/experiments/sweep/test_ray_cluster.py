import re
import shutil
import socket
import subprocess
import sys

import pytest

from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep.ray_cluster import validate_ray_address

pytest.importorskip("ray")

# Stands in for the user's cluster. The patches keep this head node on loopback and stop its cloud metadata queries.
HEAD_NODE_SCRIPT = """
import os, subprocess, sys
from unittest.mock import patch
import ray

environment = dict(os.environ)
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
with patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False), patch("ray._private.node.Node.start_api_server"):
    ray.init("local", num_cpus=1, include_dashboard=False, resources={"TPU": 0}, object_store_memory=100 * 2**20)
subprocess.run([sys.executable, *sys.argv[1:], ray.get_runtime_context().gcs_address], env=environment, check=True)
"""
DRIVER_SCRIPT = """
import os, sys
from pathlib import Path
from yolonsa.config import TrainConfig
from yolonsa.experiments.sweep.ray_cluster import run_trials_on_ray

def run_trial(config, run_directory):
    if not run_directory.exists():
        run_directory.mkdir()
        os.kill(os.getpid(), 9)
    return "retried"

run_directory, address = sys.argv[1:]
for _, message in run_trials_on_ray(run_trial, [(TrainConfig(device="cpu"), Path(run_directory))], address, None):
    print(message, flush=True)
"""
TERMINATED_DRIVER_SCRIPT = """
import os, signal, sys, time
from contextlib import suppress
from pathlib import Path
from yolonsa.config import TrainConfig
from yolonsa.experiments.sweep.ray_cluster import run_trials_on_ray
from yolonsa.interrupts import handle_interrupts

def run_trial(config, path, driver_id=os.getpid()):
    with handle_interrupts() as handler:
        handler.is_deferred = True
        os.kill(driver_id, signal.SIGTERM)
        while not handler.is_requested:
            time.sleep(0.02)
        time.sleep(1)
        path.write_text("saved")
    raise KeyboardInterrupt

path, address = sys.argv[1:]
with suppress(KeyboardInterrupt), handle_interrupts():
    list(run_trials_on_ray(run_trial, [(TrainConfig(device="cpu"), Path(path))], address, None))
"""


def test_malformed_and_unreachable_addresses_are_rejected():
    with pytest.raises(YolonsaError, match="must be local"):
        validate_ray_address("locl")
    with socket.socket() as unlistening_socket, pytest.raises(YolonsaError, match="Cannot connect"):
        unlistening_socket.bind(("127.0.0.1", 0))
        validate_ray_address(f"127.0.0.1:{unlistening_socket.getsockname()[1]}")


def run_driver(script, directory):
    """Run `script` in a network namespace that has only loopback, where strace records every address."""
    if not all(map(shutil.which, ("strace", "unshare", "ip"))) or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("requires strace, ip and network namespaces")
    head_path, driver_path = directory / "head.py", directory / "driver.py"
    head_path.write_text(HEAD_NODE_SCRIPT)
    driver_path.write_text(script)
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    command += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", directory / "trace"]
    command += [sys.executable, head_path, driver_path, directory / "trial"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_sigterm_lets_a_running_trial_save(tmp_path):
    result = run_driver(TERMINATED_DRIVER_SCRIPT, tmp_path)
    assert result.returncode == 0 and (tmp_path / "trial").read_text() == "saved", result.stderr


def test_driver_contacts_only_the_cluster_and_retries_a_killed_worker(tmp_path):
    result, trace_path = run_driver(DRIVER_SCRIPT, tmp_path), tmp_path / "trace"
    assert "retried" in result.stdout.splitlines(), result.stderr
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace_path.read_text())
    assert addresses and set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace_path.read_text()
