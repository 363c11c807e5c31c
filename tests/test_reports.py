"""What the figures draw, and what a report holds."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import modegraft as mg
from modegraft import reports
from modegraft.reports.graft import write_graft_report
from modegraft.reports.poles import leading
from modegraft.reports.tables import footnote, readable
from modegraft.stack import StackRegularizer

RNG = np.random.default_rng(0)
T, X = 0.01 * np.arange(200), np.linspace(0, 1, 12)
GRID = np.stack(np.meshgrid(X, X[:7], indexing="ij"), axis=-1).reshape(-1, 2)
FADING = np.exp(-0.5 * T) * np.cos(2 * np.pi * 4 * T)


@pytest.fixture(scope="module")
def model():
    second = np.exp(-2 * T) * np.cos(2 * np.pi * 11 * T)
    values = np.outer(FADING, np.sin(np.pi * X)) + np.outer(second, np.sin(2 * np.pi * X))
    return mg.fit(values + RNG.normal(0, 0.02, values.shape), T, coords=X)


def proportional(drawn, expected):
    return mg.mac(np.ravel(drawn), np.ravel(expected)).item() == pytest.approx(1, abs=1e-6)


def test_a_report_is_one_file_with_every_figure(model, tmp_path):
    model.report(tmp_path / "new" / "fit.html")
    page = (tmp_path / "new" / "fit.html").read_text(encoding="utf-8")
    images = dict(re.findall(r'alt="(\w+)[^"]*" width="\d+" src="data:[^,]*,([^"]*)"', page))
    assert [*images] == ["Poles", "Frequency", "Decay", "Mode", "Animation", "MAC", "Held"]
    assert len(images) == len(re.findall(r"\b(src|href)=", page))
    assert Image.open(io.BytesIO(base64.b64decode(images["Animation"]))).n_frames > 8
    with pytest.raises(mg.InputError, match="cannot be written"):
        model.report(tmp_path)


def test_reports_of_noise_of_a_real_pole_and_of_a_host(tmp_path):
    with pytest.warns(mg.ModegraftWarning, match="No mode"):
        noise = mg.fit(RNG.normal(size=(100, 3)), T[:100])
    wrapped = mg.wrap(nn.GRU(12, 4), np.outer(FADING, 1 + X), T)
    cases = {"No mode": noise, "1 mode,": mg.fit(np.exp(-3 * T), T), "with GRU as host": wrapped}
    for said, model in cases.items():
        model.report(tmp_path / "fit.html")
        assert said in (tmp_path / "fit.html").read_text(encoding="utf-8")
        assert said in model._repr_html_()


def test_intervals_envelopes_mac_and_errors_are_the_models(model):
    modes = model.modes()
    bars = reports.plot_damping(modes).axes[0].containers[0][2][1].get_segments()
    widths = [high[1] - low[1] for low, high in bars]
    assert widths == pytest.approx((392 * modes.damping_ratio_error).tolist())
    t, envelope = reports.plot_envelopes(modes).axes[0].lines[1].get_data()
    assert np.allclose(envelope, np.exp(-2 * t), atol=0.01)
    assert np.allclose(reports.plot_mac(model).axes[0].images[0].get_array(), np.eye(2), atol=1e-3)
    curves = {
        line.get_label(): line.get_ydata() for line in reports.plot_held_out(model).axes[0].lines
    }
    assert np.array_equal(pd.DataFrame(curves), model.held_out())


def test_a_line_is_drawn_in_order_and_in_its_strongest_channel():
    x = RNG.permutation(X)
    values = np.stack([RNG.normal(0, 1e3, (200, 12)), np.outer(FADING, np.cos(3 * x))], axis=1)
    places, drawn = reports.plot_shapes(mg.fit(values, T, coords=x)).axes[0].lines[0].get_data()
    assert np.array_equal(places, X)
    assert proportional(drawn, np.cos(3 * X))


@pytest.mark.parametrize(
    ("coords", "kind"),
    [
        (RNG.permutation(GRID), "QuadMesh"),
        (RNG.random((40, 2)), "PathCollection"),
        (np.column_stack([RNG.random((400, 2)), np.ones(400)]), "TriMesh"),
        (RNG.random((40, 3)), "Path3DCollection"),
    ],
)
def test_fields_are_drawn_at_their_places(coords, kind):
    model = mg.fit(np.outer(FADING, coords[:, 0] + 3 * coords[:, 1]), T, coords=coords)
    (drawn,) = reports.plot_shapes(model).axes[0].collections
    assert type(drawn).__name__ == kind
    if kind == "QuadMesh":
        corners = drawn.get_coordinates()
        places = (corners[1:, 1:] + corners[:-1, :-1]).reshape(-1, 2) / 2
    else:
        places = coords[np.lexsort(coords.T), :2] if kind == "TriMesh" else drawn.get_offsets()
    assert proportional(drawn.get_array(), places @ [1, 3])


def test_an_image_without_coordinates_has_a_hole_where_nothing_was_seen():
    values = np.outer(FADING, 1 + GRID[:, 0]).reshape(-1, 1, 12, 7)
    values[:, 0, 3, 5] = np.nan
    drawn = reports.plot_shapes(mg.fit(values, T)).axes[0].collections[0].get_array()
    assert np.argwhere(drawn.mask).tolist() == [[3, 5]]


def test_the_table_shows_the_digits_that_its_intervals_support(model):
    modes = model.modes().assign(frequency=[0, 1 / 86400 / 30], frequency_error=[0, 1e-10])
    modes = modes.assign(decay_rate=[1.23456, 4321.0], decay_rate_error=[0.01, np.nan])
    modes = modes.assign(note=["faint; slow", ""], trusted=[False, True])
    modes.attrs["time_unit"] = "s"
    table = readable(modes)
    assert table["frequency (Hz)"].tolist() == ["0", "3.858e-07 ± 2e-10"]
    assert table["period"].tolist() == ["", "30 days"]
    assert table["decay rate"].tolist() == ["1.235 ± 0.020", "4321"]
    assert table["trusted"].tolist() == ["no: a b", "yes"]
    assert footnote(modes).endswith("(a) faint.\n(b) slow.")


def test_bad_arguments(model):
    for draw, cause in [
        (lambda: reports.plot_poles(model), "modes"),
        (lambda: reports.plot_mac(model.modes()), "fit or wrap"),
        (lambda: reports.plot_shapes(model, [2]), "mode is 2"),
        (lambda: reports.plot_shapes(model, []), "no mode"),
        (lambda: reports.animate_mode(model, channel=1), "channel is 1"),
    ]:
        with pytest.raises(mg.InputError, match=cause):
            draw()


def test_a_faint_sharp_resonance_is_drawn_beside_strong_slow_motion():
    modes = pd.DataFrame({"frequency": [1, 2, 3, 700, 900], "energy": [0.3, 0.5, 0.1, 0.01, 0.09]})
    modes = modes.assign(frequency_error=0.1, decay_rate=1, decay_rate_error=0.1)
    modes = modes.assign(trusted=[True] * 4 + [False])
    assert leading(modes, 2).frequency.tolist() == [2, 700]


def test_a_stack_is_reported_host_by_host(tmp_path):
    used, idle = nn.GRU(2, 3), nn.GRU(2, 3)
    grafts = {"used": mg.attach(used), "idle": mg.attach(idle)}
    used(torch.randn(30, 4, 2))
    grafts["used"].penalty()
    stack = StackRegularizer({name: graft.regularizer for name, graft in grafts.items()})
    write_graft_report(tmp_path / "run.html", stack)
    page = (tmp_path / "run.html").read_text(encoding="utf-8")
    assert "used: Koopman modes" in page
    assert 'alt="Decay envelopes"' in page
    assert "idle:" not in page
