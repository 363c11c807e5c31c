import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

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


@pytest.mark.parametrize("make", [Forecaster, lambda: nn.GRU(12, 8)])
def test_fit_trains_the_host_as_forcing(values, make):
    host, t, options = make(), torch.arange(24), {"role": "forcing", "modes": 2}
    before = [p.clone() for p in host.parameters()]

    def error(model):
        windows = values.unfold(1, 12, 3).flatten(0, 1).transpose(1, 2)
        return (model.forecast(t[:12], list(windows[:, :1])) - windows).norm()

    untrained = error(mg.wrap(host, list(values), t, **options))
    assert error(mg.fit(list(values), t, host, steps=100, **options)) < untrained
    assert not torch.equal(before[0], next(host.parameters()))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTMCell])
def test_an_encoder_learns_what_a_first_frame_implies(kind):
    """Each swing is released with a speed that its displacement decides."""
    t, first = torch.arange(6.0), 2 * torch.rand(200, 1) - 1
    values = (first * (0.5 * t).cos() + (2 * first.abs() - 1) * (0.5 * t).sin())[..., None]

    def error(model):
        return (model.forecast(t, list(values[160:, :1])) - values[160:]).norm()

    untrained = error(mg.wrap(kind(1, 16), list(values[:160]), t))
    assert error(mg.fit(list(values[:160]), t, kind(1, 16), steps=200, role="encoder")) < untrained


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


def unroll(cell, frames):
    state = None
    for frame in frames.unbind(1):
        state = cell(frame, state)
    return state


@pytest.mark.parametrize("kind", ["GRU", "LSTM", "RNN"])
def test_a_loop_over_a_cell_is_read_as_the_layer_is(kind, values):
    layer, cell = getattr(nn, kind)(12, 4, batch_first=True), getattr(nn, f"{kind}Cell")(12, 4)
    cell.load_state_dict({name[:-3]: value for name, value in layer.state_dict().items()})
    whole, stepped = mg.attach(layer), mg.attach(cell)
    for _ in range(3):
        layer(values), unroll(cell, values)
        assert stepped.penalty().item() == pytest.approx(whole.penalty().item(), rel=1e-3)
    assert stepped.metrics() == pytest.approx(whole.metrics(), rel=1e-2, abs=1e-4)
    assert stepped.metrics()["data_modes"] > 0


def test_a_cell_gives_way_to_a_layer_unless_it_is_named():
    model = nn.ModuleDict({"cell": nn.GRUCell(2, 3), "layer": nn.GRU(3, 3)})
    graft = mg.attach(model)
    assert graft.adapter.host is model["layer"]
    graft.remove()
    assert mg.attach(model, site="cell").adapter.host is model["cell"]


def test_a_packed_batch_of_equal_lengths_is_the_plain_batch(values):
    gru, found = nn.GRU(12, 4, batch_first=True), []
    for given in values, pack_sequence(list(values)):
        graft = mg.attach(gru)
        for _ in range(3):
            gru(given)
            graft.penalty()
        found.append(graft.metrics())
        graft.remove()
    assert found[1] == pytest.approx(found[0], rel=1e-2, abs=1e-4)


def test_a_wrapped_lstm_takes_and_returns_what_the_host_does(values):
    wrapped = mg.wrap(nn.LSTM(12, 8), list(values), torch.arange(24), modes=2)
    sequences = [values[0, :5], values[1, :9], values[2, :7]]
    output, (last, _) = wrapped(pack_sequence(sequences, enforce_sorted=False))
    for index, (one, found) in enumerate(zip(sequences, unpack_sequence(output), strict=True)):
        torch.testing.assert_close(found, wrapped(one)[0], atol=1e-4, rtol=0)
        assert torch.equal(last[0, index], found[-1])
    hidden, _ = mg.wrap(nn.LSTMCell(12, 8), list(values), torch.arange(24), modes=2)(values[:, 0])
    assert (hidden - values[:, 1]).norm() < 0.3 * (values[:, 0] - values[:, 1]).norm()


class Gated(nn.Module):
    """A state-space model, from a frame to the next, with or without a cell inside."""

    def __init__(self, cell):
        super().__init__()
        self.inner = nn.GRUCell(2, 16) if cell else nn.Sequential(nn.Linear(2, 16), nn.Tanh())
        self.head = nn.Linear(16, 2)

    def forward(self, state):
        return self.head(self.inner(state))


@pytest.mark.parametrize("cell", [False, True])
def test_a_users_state_space_model_learns_what_the_modes_miss(cell):
    frames = [4 * torch.rand(48, 2) - 2]
    for _ in range(11):
        angle, speed = frames[-1].unbind(1)
        speed = 0.98 * speed - 0.4 * angle + 0.2 * angle.abs()
        frames.append(torch.stack([angle + 0.1 * speed, speed], 1))
    values, t = torch.stack(frames, 1), torch.arange(12)

    def error(model):
        return (model(values[40:, 0]) - values[40:, 1]).norm()

    untrained = error(mg.wrap(Gated(cell), list(values[:40]), t))
    trained = mg.fit(list(values[:40]), t, Gated(cell), steps=200, role="forcing")
    assert error(trained) < untrained / 1.5


def test_a_module_that_is_fed_its_own_output_is_its_own_transition():
    step = nn.Linear(2, 2, bias=False)
    step.weight.data = torch.tensor([[0.0, 0.5], [-0.5, 0.0]])
    for between, expansion in (nn.Identity(), 0.5), (nn.Tanh(), None):
        graft = mg.attach(step, site="")
        step(between(step(torch.randn(16, 2))))
        graft.penalty()
        assert graft.metrics().get("expansion") == pytest.approx(expansion)
        graft.remove()


def test_a_module_that_gives_no_next_frame_is_refused_with_what_it_gave(values):
    with pytest.raises(mg.InputError, match=r"next: .*returned \(3, 5\).*site="):
        mg.wrap(nn.Linear(12, 5), list(values), torch.arange(24))


def test_a_wrapped_layer_remembers_earlier_frames_and_sees_no_later_ones():
    t = torch.arange(60.0)
    wave = (torch.cos(0.3 * t) + torch.cos(0.8 * t))[:, None]
    wrapped = mg.wrap(nn.GRU(1, 4), wave, t)
    following = wrapped(wave[20:])[0]
    torch.testing.assert_close(following[7:-1], wave[28:], atol=1e-2, rtol=0)
    for length in 1, 3, 8:
        torch.testing.assert_close(wrapped(wave[20 : 20 + length])[0], following[:length])


def test_a_compiled_cell_is_recorded_as_it_is_without():
    cell, x, found = nn.GRUCell(2, 3), torch.randn(16, 2), []
    for called in cell, torch.compile(cell, backend="aot_eager"):
        graft = mg.attach(cell)
        called(x, called(x))
        found.append(torch.autograd.grad(graft.penalty(), cell.weight_ih)[0])
        assert graft.metrics()["pairs"] == 16
        graft.remove()
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-10)


def test_cells_in_layers_are_attached_together(values):
    cells, lower, upper = nn.ModuleList([nn.GRUCell(12, 4), nn.LSTMCell(4, 3)]), None, None
    graft = mg.attach(cells)
    for frame in values[:4].unbind(1):
        lower = cells[0](frame, lower)
        upper = cells[1](lower, upper)
    graft.penalty()
    assert [graft.metrics()[f"{index}/pairs"] for index in range(2)] == [4 * 23] * 2


def test_a_wrapped_module_takes_its_own_keyword_and_drops_no_other_argument(values):
    class Driven(nn.Linear):
        def forward(self, state, push=None):
            return super().forward(state) + (0 if push is None else push)

    wrapped, x = mg.wrap(Driven(12, 12), list(values), torch.arange(24), modes=2), values[:, 0]
    assert torch.equal(wrapped(state=x, y=x), wrapped(x))
    for call in lambda: wrapped(x, x), lambda: wrapped(x, push=x):
        with pytest.raises(mg.InputError, match="frames alone"):
            call()


def test_contract_with_dropout():
    host, x = nn.GRU(3, 5, 2, dropout=0.2), torch.randn(9, 12, 3)
    check_adapter(host, lambda: host(x)[0])


def behind_an_encoder(layer, decoded, stop=None, **options):
    """The encoder's spread after training to forecast the data or its own output, and the graft."""
    torch.manual_seed(0)
    series = two_tone(64, 10, torch.Generator().manual_seed(0))
    parts = nn.Linear(12, 4), layer(4, 8), nn.Linear(8, 12 if decoded else 4)
    (encoder, step, head), model = parts, nn.ModuleList(parts)
    graft = mg.attach(model, total_steps=150, **options)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for index in range(150):
        if index == stop:
            saved = graft.state_dict()
            graft.remove()
            graft = mg.attach(model, total_steps=150, **options)
            graft.load_state_dict(saved)
        frames, state = series.transpose(0, 1), None
        z = encoder(frames)
        if layer is nn.GRUCell:
            states = torch.stack([state := step(one, state) for one in z[:-1]])
        else:
            states = step(z[:-1])[0]
        optimizer.zero_grad()
        miss = head(states) - (frames if decoded else z)[1:]
        (miss.square().mean() + graft.penalty()).backward()
        optimizer.step()
    return float(z.detach().flatten(0, 1).std(0).min()), graft


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.GRUCell])
def test_an_encoder_that_is_its_own_target_is_kept_from_collapsing(layer):
    assert behind_an_encoder(layer, False)[0] > 0.1


def test_the_report_names_a_collapsed_encoder(tmp_path):
    spread, graft = behind_an_encoder(nn.GRU, False, monitor=True)
    assert spread < 0.02
    assert "The encoder in front" in graft.report(tmp_path / "run.html").read_text("utf-8")


def test_an_encoders_terms_resume_and_leave_a_decoded_one_alone():
    assert behind_an_encoder(nn.GRU, False, stop=40)[0] == behind_an_encoder(nn.GRU, False)[0]
    graft = behind_an_encoder(nn.GRU, True)[1]
    assert graft.metrics()["feed_spread_kept"] > 0.5
    assert graft.metrics()["penalty"] == 0


def test_the_state_of_another_site_is_refused(values):
    model = Forecaster()
    graft = mg.attach(model, site="head")
    model(values)
    graft.penalty()
    graft.remove()
    other = mg.attach(model)
    other.load_state_dict(graft.state_dict())
    model(values)
    with pytest.raises(mg.InputError, match="site that was saved"):
        other.penalty()
