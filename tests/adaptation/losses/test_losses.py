"""Each loss against a reference loop of its equation."""

import math
from itertools import product
from statistics import mean

import pytest
import torch

from yolonsa.adaptation.losses.consistency import compute_consistency_loss
from yolonsa.adaptation.losses.contrastive import compute_contrastive_loss
from yolonsa.adaptation.losses.information import compute_information_loss
from yolonsa.adaptation.losses.pixel_weights import BACKGROUND
from yolonsa.constants import IGNORE


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_cosine(a, b):
    return float(a @ b / (a.norm() * b.norm()))


def compute_reference_contrastive_loss(student, teacher, classes, negatives, temperature):
    centres = {
        class_index: teacher[classes == class_index].mean(0) for class_index in classes[classes >= 0].tolist()
    }  # Eq. 13
    losses = []
    for node, class_index in zip(student, classes.tolist(), strict=True):
        if class_index >= 0:
            centre_similarities = {name: compute_cosine(node, centre) for name, centre in centres.items()}  # Eq. 14
            hardest = sorted(compute_cosine(node, other) for other in teacher[classes == BACKGROUND])[
                -negatives:
            ]  # Eq. 15
            total = sum(math.exp(similarity / temperature) for similarity in [*centre_similarities.values(), *hardest])
            losses.append(-math.log(math.exp(centre_similarities[class_index] / temperature) / total))  # Eq. 17
    return mean(losses)


def compute_reference_information_loss(scores, count):
    def compute_entropy(probabilities):
        return -sum(probability * math.log(probability) for probability in probabilities if probability)

    rows = []
    for image in scores:
        for candidate in sorted(image.T.tolist(), key=max)[-count:]:
            probabilities = [*candidate, 1 - max(candidate)]
            rows.append([probability / sum(probabilities) for probability in probabilities])
    return mean(map(compute_entropy, rows)) - compute_entropy(map(mean, zip(*rows, strict=True)))


@pytest.mark.parametrize("shape", [(4, 5), (7,)], ids=["cells", "instances"])
def test_consistency_loss_matches_reference_loop(shape):
    student, teacher, weights = torch.randn(2, 3, *shape), torch.randn(2, 3, *shape), torch.rand(2, *shape)
    total = 0.0
    for image, *index in product(*map(range, weights.shape)):
        errors = [float(student[image, c, *index] - teacher[image, c, *index]) ** 2 for c in range(3)]
        total += float(weights[image, *index]) * mean(errors)
    assert compute_consistency_loss(student, teacher, weights).item() == pytest.approx(
        total / weights.sum().item(), rel=1e-5
    )


@pytest.mark.parametrize(
    "classes",
    [
        [0, 1, 2, 0, 1, BACKGROUND, BACKGROUND, BACKGROUND, BACKGROUND, IGNORE],
        [2, 2, 0, IGNORE, BACKGROUND],
        [0, 1, 1],
        [1, BACKGROUND],
    ],
    ids=["all node types", "a class absent", "no background", "fewer nodes than negatives"],
)
@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_contrastive_loss_matches_reference_loop(classes, temperature):
    classes = torch.tensor(classes)
    student, teacher = torch.randn(2, len(classes), 6) * (0.1 + torch.rand(len(classes), 1))
    expected = compute_reference_contrastive_loss(student, teacher, classes, 3, temperature)
    assert compute_contrastive_loss(student, teacher, classes, 3, 3, temperature).item() == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.parametrize(("class_count", "candidate_count"), [(3, 20), (1, 20), (3, 2)])
def test_information_loss_matches_reference_loop(class_count, candidate_count):
    scores = torch.rand(2, class_count, candidate_count)
    assert compute_information_loss(scores, 5).item() == pytest.approx(
        compute_reference_information_loss(scores, 5), abs=1e-5
    )


def test_information_loss_is_lowest_for_confident_diverse_predictions():
    diverse, identical, uncertain = (
        torch.eye(2)[None],
        torch.tensor([[[1.0, 1.0], [0.0, 0.0]]]),
        torch.full((1, 2, 2), 0.5),
    )
    assert compute_information_loss(diverse).item() == pytest.approx(-math.log(2))
    assert [compute_information_loss(identical).item(), compute_information_loss(uncertain).item()] == pytest.approx(
        [0, 0], abs=1e-6
    )


def test_losses_and_gradients_are_zero_without_objects():
    student, teacher = torch.randn(4, 6, requires_grad=True), torch.randn(4, 6)
    for loss in (
        compute_consistency_loss(student, teacher, torch.zeros(4)),
        compute_contrastive_loss(student, teacher, torch.full((4,), BACKGROUND), 2, 2, 1.0),
        compute_contrastive_loss(student, teacher, torch.full((4,), IGNORE), 2, 2, 1.0),
    ):
        assert loss == 0
        assert not torch.autograd.grad(loss, student)[0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_neither_overflows_nor_rounds(dtype):
    student, teacher = (1000 * torch.randn(2, 4, 6)).to(dtype)
    classes, scores = torch.tensor([0, 0, BACKGROUND, IGNORE]), torch.tensor([[[0, 1, 1e-7, 0.3]]]).to(dtype)
    for loss, half in (
        (lambda values: compute_consistency_loss(values, teacher, torch.ones(4)), student),
        (lambda values: compute_contrastive_loss(values, teacher, classes, 1, 2, 0.1), student),
        (compute_information_loss, scores),
    ):
        half = half.clone().requires_grad_()
        assert loss(half) == loss(half.float())
        assert torch.autograd.grad(loss(half), half)[0].isfinite().all()
