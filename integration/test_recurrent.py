import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import modegraft as mg
from modegraft.experiments.systems import two_tone
from modegraft.testing import check_adapter


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(12, 8, batch_first=True), nn.Linear(8, 12)

    def forward(self, x):
        return self.head(self.gru(x)[0])


@pytest.fixture
def values():
    return two_tone(20, 24, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"batch_first": True, "num_layers": 2}])
def test_contract(layer, options):
    host, x = layer(3, 5, **options), torch.randn(9, 12, 3)
    check_adapter(host, lambda: host(x)[0])


@pytest.mark.parametrize("form", ["default", "reference"])
def test_contract_inside_a_users_module(values, form):
    model = Forecaster().double()
    check_adapter(model, lambda: model(values.double()), form=form)


def test_both_layouts_give_the_same_modes(values):
    tables = []
    for batch_first in True, False:
        torch.manual_seed(0)
        gru = nn.GRU(12, 4, batch_first=batch_first)
        graft = mg.attach(gru, "observability")
        gru(values if batch_first else values.transpose(0, 1))
        graft.penalty()
        tables.append(graft.modes().frequency.to_numpy())
    assert tables[0] == pytest.approx(tables[1], abs=1e-5)


def test_padding_of_packed_sequences_is_left_out():
    gru = nn.GRU(3, 4)
    graft = mg.attach(gru, "observability")
    gru(pack_sequence([torch.randn(length, 3) for length in (4, 9, 6)], enforce_sorted=False))
    graft.penalty()
    assert graft.metrics()["pairs"] == 3 + 8 + 5


@pytest.mark.parametrize("role", ["forcing", "encoder"])
@pytest.mark.parametrize("make", [Forecaster, lambda: nn.GRU(12, 8)])
def test_fit_trains_the_host(values, make, role):
    host, t = make(), torch.arange(24)
    before = [p.clone() for p in host.parameters()]

    def error(model):
        windows = values.unfold(1, 12, 3).flatten(0, 1).transpose(1, 2)
        return (model.forecast(t[:12], list(windows[:, :1])) - windows).norm()

    untrained = error(mg.wrap(host, list(values), t, role=role, modes=2))
    assert error(mg.fit(list(values), t, host, role=role, modes=2, steps=100)) < untrained
    assert not torch.equal(before[0], next(host.parameters()))


def test_a_wrapped_model_is_called_like_its_host(values):
    wrapped = mg.wrap(Forecaster(), list(values), torch.arange(24), role="forcing")
    following = wrapped(values)
    assert (following[:, :-1] - values[:, 1:]).norm() < 0.3 * values.diff(dim=1).norm()

    output, last = mg.wrap(nn.GRU(12, 8), list(values), torch.arange(24))(values.transpose(0, 1))
    assert (output.shape, last.shape) == ((24, 20, 12), (1, 20, 12))


def test_by_default_it_encodes_so_a_frame_need_not_be_the_whole_state():
    t = torch.arange(200.0)
    wave = (torch.cos(0.3 * t) + torch.cos(0.8 * t))[:, None]
    model = mg.fit(wave[:100], t[:100], nn.GRU(1, 4), steps=10)
    torch.testing.assert_close(model.forecast(t), wave, atol=1e-3, rtol=0)
