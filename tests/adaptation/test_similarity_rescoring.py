import pytest
import torch
from torch.nn.functional import normalize

from yolonsa.adaptation import similarity_rescoring
from yolonsa.adaptation.similarity_rescoring import pool_roi_embeddings, rescore_by_similarity
from yolonsa.boxes import PADDING, Boxes
from yolonsa.constants import IGNORE


def sample_embeddings(class_index, count):
    return normalize(torch.eye(8)[class_index] + 0.1 * torch.randn(count, 8))


def test_embedding_is_the_normalised_mean_of_the_features_in_a_box():
    features = torch.zeros(2, 3, 6, 8)
    features[:, 0], features[0, :, 1:5, 4:], features[1, :, :3, :3] = 1, torch.eye(3)[1, :, None, None] * 5, 2
    xyxy = torch.tensor([[[56.0, 14, 112, 70], [0, 0, 42, 42]]] * 2)
    boxes = Boxes(xyxy, torch.tensor([[0, 1], [IGNORE, 0]]), torch.ones(2, 2))
    expected = normalize(torch.tensor([[0.0, 1, 0], [1, 0, 0], [1, 1, 1]]))
    torch.testing.assert_close(pool_roi_embeddings(features.half(), boxes, 14), expected)
    assert pool_roi_embeddings(features, Boxes(xyxy, torch.full((2, 2), PADDING), boxes.scores), 14).shape == (0, 3)


@pytest.mark.parametrize("max_reference_count", [10_000, 120], ids=["all compared", "a sample compared"])
def test_detections_dissimilar_to_exemplars_get_lower_scores(max_reference_count, monkeypatch):
    monkeypatch.setattr(similarity_rescoring, "MAX_REFERENCE_COUNT", max_reference_count)
    torch.manual_seed(0)
    # Each class has 150 true positives, then 50 with embeddings of the other class. Their scores are similar.
    embeddings = torch.cat(
        [sample_embeddings(0, 150), sample_embeddings(1, 50), sample_embeddings(1, 150), sample_embeddings(0, 50)]
    )
    scores, classes = 0.5 + 0.1 * torch.rand(400), torch.arange(400) // 200
    original_scores = scores.clone()
    rescored = rescore_by_similarity(
        scores,
        classes,
        embeddings,
        torch.arange(60) // 30,
        torch.cat([sample_embeddings(0, 30), sample_embeddings(1, 30)]),
    ).view(2, 200)
    assert rescored[:, :150].min() > 3 * rescored[:, 150:].max() > 0
    assert torch.equal(scores, original_scores)


@pytest.mark.parametrize(("boxes", "exemplars"), [(5, 30), (200, 2), (200, 0), (0, 30)])
def test_scores_are_unchanged_with_too_few_detections_or_exemplars(boxes, exemplars):
    scores = torch.rand(boxes)
    rescored = rescore_by_similarity(
        scores, torch.zeros(boxes), sample_embeddings(0, boxes), torch.zeros(exemplars), sample_embeddings(1, exemplars)
    )
    assert torch.equal(rescored, scores)


def test_uniform_embedding_shift_preserves_scores():
    torch.manual_seed(0)
    exemplar_embeddings = normalize(torch.eye(8)[0] + 0.5 * torch.randn(60, 8))
    shifted = normalize(sample_embeddings(0, 200) + 3 * torch.eye(8)[1])  # a common offset, as fog causes
    rescored = rescore_by_similarity(
        torch.full((200,), 0.5), torch.zeros(200), shifted, torch.zeros(60), exemplar_embeddings
    )
    assert rescored.min() > 0.25
