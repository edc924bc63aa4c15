import pytest
import torch

from yolonsa.engine.training.muon import UPDATE_RMS, Muon, orthogonalise_matrices


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def run_steps(optimizer, parameters, gradients):
    for step in gradients:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = gradient.clone().reshape(parameter.shape)
        optimizer.step()
    return parameters


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalisation_keeps_singular_vectors_and_equalises_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    result = orthogonalise_matrices(left * torch.logspace(-1, 1, 16) @ right)
    values = left.mT @ result @ right.mT
    singular_values = values.diagonal(dim1=1, dim2=2)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.3
    torch.testing.assert_close(values, singular_values.diag_embed(), atol=1e-3, rtol=0)
    assert not orthogonalise_matrices(torch.zeros(1, *shape)).any()


def test_filters_match_torch_muon_and_other_parameters_match_adamw():
    gradients = [[torch.randn(32, 144), torch.randn(32, 144), torch.randn(32)] for _ in range(4)]
    *filters, bias = parameters = [
        *(torch.zeros(32, 16, 3, 3).to(memory_format=torch.channels_last) for _ in range(2)),
        torch.zeros(32),
    ]
    groups = [{"params": filters, "muon": True}, {"params": [bias], "muon": False}]
    run_steps(Muon(groups, 0.01, weight_decay=0, fused=True), parameters, gradients)

    *matrices, vector = torch.zeros(32, 144), torch.zeros(32, 144), torch.zeros(32)
    reference = torch.optim.Muon(matrices, 0.01 * UPDATE_RMS / 0.2, 0, 0.9, adjust_lr_fn="match_rms_adamw")
    run_steps(reference, matrices, [step[:2] for step in gradients])
    run_steps(torch.optim.AdamW([vector], 0.01, weight_decay=0), [vector], [step[2:] for step in gradients])
    for actual, expected in zip(filters, matrices, strict=True):
        assert (actual.flatten(1) - expected).norm() < 0.05 * expected.norm()  # torch's iterates in bfloat16
    torch.testing.assert_close(bias, vector)
