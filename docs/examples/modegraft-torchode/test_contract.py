import math

import pytest
import torch
import torchode
from torch import nn

import modegraft as mg
from modegraft.testing import check_adapter, check_wrapping

T = torch.linspace(0, 1, 11)
SPIRAL = torch.tensor([[-0.2, 3.0], [-3.0, -0.2]])


class Field(nn.Linear):
    def forward(self, t, y):
        return super().forward(y)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        field = Field(2, 2, bias=False)
        field.weight.data = SPIRAL.clone()
        term = torchode.ODETerm(field)
        controller = torchode.IntegralController(1e-6, 1e-6, term=term)
        self.solver = torchode.AutoDiffAdjoint(
            torchode.Dopri5(term), controller, backprop_through_step_size_control=False
        )

    def forward(self, y, t=T[:2]):
        problem = torchode.InitialValueProblem(y, t_eval=t.expand(len(y), -1))
        return self.solver.solve(problem).ys[:, -1]


@pytest.fixture
def start():
    return torch.randn(8, 2, generator=torch.Generator().manual_seed(0))


def test_the_contract(start):
    model, values = Model(), start @ torch.matrix_exp(T[:, None, None] * SPIRAL.T)
    check_adapter(model, lambda: model(start, T))
    check_wrapping(model, lambda called: called(start), list(values.unbind(1)), T)


def test_the_modes_are_the_fields_whatever_each_rows_times(start):
    model = Model()
    graft = mg.attach(model)
    model(start, T + torch.arange(8)[:, None] % 2)
    graft.penalty()
    assert graft.modes().frequency.item() == pytest.approx(3 / math.tau, rel=1e-3)
