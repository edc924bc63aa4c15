import pytest

from yolonsa.engine.training.batch_size import MAX_BATCH_SIZE, select_batch_size


@pytest.mark.parametrize(
    ("budget_bytes", "image_count", "expected"),
    [(1000, 9999, 48), (1000, 30, 28), (10**6, 9999, MAX_BATCH_SIZE), (100, 9999, 4)],
)
def test_batch_is_the_largest_multiple_of_4_within_the_limits(budget_bytes, image_count, expected):
    assert select_batch_size(lambda size: 500 + 10 * size, budget_bytes, image_count) == expected
