import pytest

from yolonsa.adaptation.collapse_detection import CollapseDetector


def list_statuses(*history):
    detector = CollapseDetector()
    return [detector.update_status(object_counts) for object_counts in history]


@pytest.mark.parametrize(
    "history",
    [
        ([2, 2], [1.5, 1.5], [0.6, 0.6], [0.1, 0.1]),
        ([1, 1], [3, 3], [8, 8], [30, 30]),
        ([2, 2], [3, 1], [3.7, 0.3], [4, 0]),
        ([0.2], [2], [0.6], [0.2]),
    ],
    ids=["count vanishes", "count explodes", "one class dominates", "count returns to its initial value"],
)
def test_collapse_is_preceded_by_doubtful_status(history):
    assert list_statuses(*history) == ["healthy", "healthy", "doubtful", "collapsed"]


@pytest.mark.parametrize(
    "history",
    [
        ([1, 0.5], [2, 0.8], [4, 1.5], [3.5, 1.2]),
        ([0.02], [0.3], [1.5], [4]),
        ([0, 0], [0, 0], [0.5, 0.1], [2, 1]),
        ([3, 0.1], [4, 0.01], [5, 0]),
    ],
    ids=["growth", "growth from a low count", "growth from zero", "one class dominant initially"],
)
def test_normal_adaptation_stays_healthy(history):
    assert set(list_statuses(*history)) == {"healthy"}
