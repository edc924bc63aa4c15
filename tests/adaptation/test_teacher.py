import torch
from torch import nn

from yolonsa.adaptation.teacher import EmaTeacher


def create_student_and_teacher():
    torch.manual_seed(0)
    student = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    return student, EmaTeacher(student, 0.75)


def test_weights_and_statistics_are_averaged():
    student, teacher = create_student_and_teacher()
    optimiser = torch.optim.SGD(student.parameters(), 0.1)
    expected = {name: value.clone() for name, value in student.state_dict().items() if value.is_floating_point()}
    for _ in range(3):
        student(torch.randn(2, 3, 4, 4) + 5).pow(3).mean().backward()
        optimiser.step()
        teacher.update()
        expected = {
            name: 0.75 * value + 0.25 * student.state_dict()[name] for name, value in expected.items()
        }  # Eq. 18
    assert expected["1.running_mean"].all()
    torch.testing.assert_close({name: teacher.model.state_dict()[name] for name in expected}, expected)


def test_teacher_forward_pass_modifies_neither_model():
    student, teacher = create_student_and_teacher()
    assert not teacher.model(torch.randn(2, 3, 4, 4) + 5).requires_grad
    assert not teacher.model[1].running_mean.any()
    assert student.training and student[0].weight.requires_grad


def test_is_finite_detects_nan_in_a_buffer():
    student, teacher = create_student_and_teacher()
    assert teacher.is_finite()
    student[1].running_var[2] = torch.nan
    teacher.update()
    assert not teacher.is_finite()
