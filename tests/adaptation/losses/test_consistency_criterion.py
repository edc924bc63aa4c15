"""ConsistencyCriterion on stub detectors with fixed maps and instances."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.functional import instance_norm, layer_norm

from yolonsa.adaptation.augmentations.warp import Warp, create_full_windows
from yolonsa.adaptation.losses.consistency_criterion import ConsistencyCriterion
from yolonsa.adaptation.losses.contrastive import compute_contrastive_loss
from yolonsa.adaptation.losses.pixel_weights import BACKGROUND
from yolonsa.boxes import Boxes
from yolonsa.config import StageConfig
from yolonsa.constants import IGNORE
from yolonsa.detectors.protocol import Instances, Maps

BATCH_SHAPE = (64, 96)
BOXES = Boxes(torch.tensor([[[16.0, 16, 48, 40], [56, 8, 88, 32]]]), torch.tensor([[1, IGNORE]]), torch.ones(1, 2))
OBJECT_CELLS = [(row, column) for row in range(2, 5) for column in range(2, 6)]
CONFIG = dict.fromkeys(["lid", "lid_external", "lid_internal", "lid_instances", "insd", "insd_temperature"], 1)
CONFIG |= {"insd_nodes": 96, "insd_negatives": 2, "peak_window": 3, "texture_weights": [0, 0.1, 1]}


@dataclass
class StubDetector:
    fixed_maps: Maps
    regions: torch.Tensor | None = None
    fixed_instances: Instances | None = None
    consistency_gain = 1.0

    def maps(self, _):
        return self.fixed_maps

    def proposals(self, _):
        return self.regions

    def instances(self, _, regions):
        self.requested_regions = regions
        return self.fixed_instances


def create_criterion(zoom=1.0, shift=(0.0, 0.0), **overrides):
    zoom = torch.full((1, 1, 2), zoom)
    warp = Warp(
        torch.zeros(1, 1, dtype=torch.long), zoom, torch.tensor([[shift]]), create_full_windows(1, BATCH_SHAPE, zoom)
    )
    return ConsistencyCriterion(BOXES, warp, BATCH_SHAPE, 2, StageConfig(**CONFIG | overrides))


def compute_terms(criterion, student, teacher):
    return {name: value.item() for name, value in criterion.compute_losses(student, None, teacher, None).items()}


@pytest.fixture
def detectors():
    torch.manual_seed(0)
    return [StubDetector(Maps([torch.randn(1, 4, 8, 12)], [torch.rand(1, 2, 8, 12)])) for _ in range(2)]


def test_pixel_terms_match_reference_loops(detectors):
    student, teacher = (detector.fixed_maps for detector in detectors)
    weights = create_criterion().compute_weights(teacher.features[0])
    student_features, teacher_features = (instance_norm(maps.features[0], eps=1e-3)[0] for maps in (student, teacher))
    external = sum((student.scores[0] - teacher.scores[0])[0, :, *cell].square().mean() for cell in OBJECT_CELLS) / 12
    internal = sum(
        weights.sampled[0][cell] * (student_features - teacher_features)[:, *cell].square().mean()
        for cell in OBJECT_CELLS
    )
    nodes = weights.texture[0] == 1
    insd = compute_contrastive_loss(
        student_features[:, nodes].T, teacher_features[:, nodes].T, weights.classes[0][nodes], 2, 2, 1
    )
    expected = {"external": external.item(), "internal": (internal / weights.sampled.sum()).item(), "insd": insd.item()}
    assert min(expected.values()) > 0
    assert compute_terms(create_criterion(), *detectors) == pytest.approx(expected, rel=1e-4)


def test_each_weight_scales_its_term_and_zero_omits_it(detectors):
    unscaled = compute_terms(create_criterion(), *detectors)
    scaled = compute_terms(create_criterion(lid=2, lid_external=3, lid_internal=5, insd=7), *detectors)
    assert {name: scaled[name] / unscaled[name] for name in unscaled} == pytest.approx(
        {"external": 6, "internal": 10, "insd": 7}
    )
    assert compute_terms(create_criterion(lid=0), *detectors).keys() == {"insd"}
    assert compute_terms(create_criterion(lid_external=0, insd=0), *detectors).keys() == {"internal"}


def test_external_loss_is_zero_for_the_same_box_in_a_zoomed_view():
    def create_box_predictor(left, top, right, bottom):
        y, x = torch.meshgrid(torch.arange(4.0, 64, 8), torch.arange(4.0, 96, 8), indexing="ij")
        return StubDetector(Maps([], [], [torch.stack([x - left, y - top, right - x, bottom - y])[None]]))

    criterion, teacher = create_criterion(1.5, (-10.0, -6.0)), create_box_predictor(16, 16, 48, 40)
    assert compute_terms(criterion, create_box_predictor(14, 18, 62, 54), teacher)["external"] < 1e-9
    assert compute_terms(criterion, create_box_predictor(16, 18, 64, 54), teacher)["external"] > 1e-3


def test_instance_terms_use_only_objects_visible_in_both_views():
    torch.manual_seed(0)
    rows = [
        ([16.0, 16, 48, 40], 1),
        ([18, 16, 50, 42], 1),
        ([8, 44, 30, 60], BACKGROUND),
        ([56, 8, 88, 32], IGNORE),  # on the ignored region
        ([30, 16, 62, 40], IGNORE),  # partly on the object
        ([2, 16, 48, 40], IGNORE),  # on the object, but truncated by the student's view
    ]
    regions, classes = (torch.tensor([column]) for column in zip(*rows, strict=True))
    student, teacher = (
        StubDetector(Maps([]), regions, Instances(torch.randn(1, 6, 5), [torch.rand(1, 6, 3)])) for _ in "st"
    )
    actual = compute_terms(create_criterion(1.0, (-4.0, 0.0), lid_instances=2), student, teacher)

    student_features, teacher_features = (
        layer_norm(detector.fixed_instances.features[0], (5,)) for detector in (student, teacher)
    )
    external = (student.fixed_instances.predictions[0] - teacher.fixed_instances.predictions[0])[0, :2].square().mean()
    internal, insd = (
        (student_features - teacher_features)[:2].square().mean(),
        compute_contrastive_loss(student_features, teacher_features, classes[0], 2, 2, 1),
    )
    expected = {"external": external, "internal": internal, "insd": insd}
    assert actual == pytest.approx({name: 2 * value.item() for name, value in expected.items()}, rel=1e-5)
    assert torch.equal(teacher.requested_regions, regions)
    assert torch.equal(student.requested_regions, regions - torch.tensor([4, 0, 4, 0]))


def test_paper_formula_matches_the_printed_equations(detectors):
    student, teacher = (detector.fixed_maps for detector in detectors)
    student.extents.append(torch.rand(1, 4, 8, 12) * 40)
    teacher.extents.append(torch.rand(1, 4, 8, 12) * 40)
    detectors[0].consistency_gain = 0.05
    criterion = create_criterion(lid_formula="paper", insd_window=3)
    weights = criterion.compute_weights(teacher.features[0])

    def compute_norm(actual, expected, cell_weights):
        squares = [(cell_weights[cell] * (actual - expected)[0, :, *cell]).square().sum() for cell in OBJECT_CELLS]
        return (sum(squares).sqrt() / cell_weights.sum()).item()

    def average_windows(features):
        cells = (weights.texture[0] == 1).nonzero().tolist()
        return torch.stack(
            [features[0, :, max(0, y - 1) : y + 2, max(0, x - 1) : x + 2].mean((1, 2)) for y, x in cells]
        )

    nodes = (average_windows(maps.features[0]) for maps in (student, teacher))
    expected = {
        "external": compute_norm(student.scores[0], teacher.scores[0], weights.foreground[0])
        + compute_norm(student.extents[0] / 8, teacher.extents[0] / 8, weights.foreground[0]),
        "internal": compute_norm(student.features[0], teacher.features[0], weights.sampled[0]),
        "insd": compute_contrastive_loss(*nodes, weights.classes[0][weights.texture[0] == 1], 2, 2, 1).item(),
    }
    assert compute_terms(criterion, *detectors) == pytest.approx(expected, rel=1e-4)
