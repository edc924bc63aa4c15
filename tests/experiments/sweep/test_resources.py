import pytest

from yolonsa.errors import YolonsaError
from yolonsa.experiments.sweep.resources import allocate_resources, validate_cluster_device


@pytest.mark.parametrize(
    ("nodes", "device", "job_count", "parallel", "expected"),
    [
        ([{"CPU": 2}], None, 6, None, (2, 1, 0)),
        ([{"CPU": 32}], None, 60, None, (8, 4, 0)),
        ([{"CPU": 32}], None, 2, None, (2, 16, 0)),
        ([{"CPU": 32}], "cpu,cpu", 60, 3, (3, 10, 0)),
        ([{"CPU": 4}, {"CPU": 32, "GPU": 4}, {"CPU": 8, "GPU": 2}], None, 60, None, (6, 4, 1)),
        ([{"CPU": 32, "GPU": 4}, {"CPU": 8, "GPU": 1}], "0,1", 60, None, (2, 16, 2)),
    ],
)
def test_cores_and_gpus_are_divided_among_trials(nodes, device, job_count, parallel, expected):
    assert allocate_resources(nodes, device, job_count, parallel) == expected


def test_unsatisfiable_gpu_requests_are_rejected():
    with pytest.raises(YolonsaError, match="No node"):
        allocate_resources([{"CPU": 8, "GPU": 1}], "0,1", 4, None)
    with pytest.raises(YolonsaError, match="CUDA_VISIBLE_DEVICES"):
        validate_cluster_device("2")
