"""Saved files, and exports to scipy and torch."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from closed_loops import KINDS, Autoencoder, T, clock, fitted, new_host, swings
from scipy.signal import lsim
from torch import nn

import modegraft as mg

SAVED = Path(__file__).with_name("saved")


def forecast(model, kind):
    _, start, inputs = fitted(kind)
    return model.forecast(clock(model), start, inputs=inputs)


@pytest.mark.parametrize("kind", [*KINDS, "reference"])
def test_a_loaded_model_is_the_saved_one(kind, tmp_path):
    model, host = fitted(kind)[0], new_host(kind)
    model.save(tmp_path / "model")
    stream = torch.get_rng_state()
    loaded = mg.load(tmp_path / "model", host)
    assert torch.equal(torch.get_rng_state(), stream)
    assert torch.equal(forecast(loaded, kind), forecast(model, kind))
    assert torch.equal(loaded.shapes(), model.shapes())
    pd.testing.assert_frame_equal(loaded.modes(), model.modes())
    pd.testing.assert_frame_equal(loaded.held_out(), model.held_out())
    assert (loaded.choice, loaded.form) == (model.choice, model.form)
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_new_process_forecasts_the_same_without_pickle(tmp_path):
    model = fitted("hidden")[0]
    model.save(tmp_path / "model")
    program = (
        "import modegraft as mg, numpy as np, pickle, torch; pickle.Unpickler = torch.load = None;"
        "np.save('forecast', mg.load('model').forecast([3.3, 100.1]))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert np.array_equal(np.load(tmp_path / "forecast.npy"), model.forecast([3.3, 100.1]))


@pytest.mark.parametrize("kind", [*KINDS, "reference"])
def test_format_1_still_opens(kind):
    case = json.loads((SAVED / "format-1" / "forecasts.json").read_text())[kind]
    model = mg.load(SAVED / "format-1" / f"{kind}.safetensors", new_host(kind))
    result = model.forecast(case["t"], np.array(case["start"]), inputs=case["inputs"])
    np.testing.assert_allclose(result[-1], case["last"], rtol=1e-4, atol=1e-6)


def test_a_state_dict_from_before_the_remainder_forecasts_as_it_did():
    state = safetensors.torch.load_file(SAVED / "state-dict-0.1.safetensors")
    values, start, expected = (state.pop(name) for name in ("values", "start", "forecast"))
    model = mg.wrap(nn.GRU(6, 6), values, range(len(values)), role="forcing", modes=1)
    model.load_state_dict(state)
    torch.testing.assert_close(model.forecast(range(9), start), expected, atol=1e-5, rtol=0)


def test_bad_files_are_refused(tmp_path):
    path = tmp_path / "model"
    fitted("free")[0].save(path)
    whole = path.read_bytes()
    cases = [
        *((whole[:length], "cut short") for length in (0, 5, 300, len(whole) - 1)),
        (safetensors.torch.save({"x": torch.ones(1)}), "not a modegraft model"),
        (whole.replace(b'"modegraft":"1"', b'"modegraft":"2"'), "format 2.*upgrade"),
        (whole.replace(b"basis.mean", b"basis.mode"), "damaged"),
    ]
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(mg.InputError, match=cause):
            mg.load(path)
    torch.save(fitted("free")[0].state_dict(), path)
    with pytest.raises(mg.InputError, match="not a modegraft model"):
        mg.load(path)
    with pytest.raises(mg.InputError, match="no file"):
        mg.load(tmp_path / "other")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    path.write_text("earlier")

    def full(_):
        raise OSError("disk full")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="disk full"):
        fitted("free")[0].save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_the_wrong_host_is_refused_and_left_alone(tmp_path):
    fitted("host")[0].save(tmp_path / "model")
    with pytest.raises(mg.InputError, match="uses a Autoencoder"):
        mg.load(tmp_path / "model")
    for middle, width, cause in (nn.Tanh(), 5, "differs.*0.bias"), (nn.ReLU(), 6, "another output"):
        host = nn.Sequential(nn.Linear(2, width), middle, nn.Linear(width, 2))
        before = host[0].weight.clone()
        with pytest.raises(mg.InputError, match=cause):
            mg.load(tmp_path / "model", host)
        assert torch.equal(host[0].weight, before)


def test_an_unused_host_is_optional_and_keeps_its_weights(tmp_path):
    model, host, x = (
        mg.fit(swings(), T[:80], Autoencoder(), form="free"),
        Autoencoder(),
        torch.ones(1, 2),
    )
    model.save(tmp_path / "model")
    before = host[0].weight.clone()
    assert torch.equal(mg.load(tmp_path / "model", host)(x), model(x))
    assert torch.equal(host[0].weight, before)
    assert torch.equal(mg.load(tmp_path / "model").forecast(T, x), model.forecast(T, x))


@pytest.mark.parametrize("channels", [0, 2])
def test_scipy_simulates_the_exported_state_space(channels):
    rng = np.random.default_rng(0)
    system = (
        [[-0.3, 6, 0], [-6, -0.3, 0], [0, 0, -1]],
        rng.normal(size=(3, 2)),
        rng.normal(size=(4, 3)),
        np.ones((4, 2)),
    )
    inputs = rng.normal(2, 3, (400, 2)) * bool(channels)
    truth = 5 + lsim(system, inputs, T, np.ones(3), interp=False)[1]
    known = inputs if channels else None
    exported, state = mg.fit(truth, T, inputs=known).state_space(truth[:10], T, known)
    assert exported.A.shape == (3, 3)
    driven = np.c_[inputs[:, :channels], np.ones(400)]
    np.testing.assert_allclose(lsim(exported, driven, T, state, interp=False)[1], truth, atol=1e-4)
    with pytest.raises(mg.InputError, match="not linear"):
        fitted("polynomial")[0].state_space()


@pytest.mark.filterwarnings("error:No complete tensor")
@pytest.mark.parametrize("kind", ["free", "forced", "polynomial", "hidden", "law"])
def test_torch_export_gives_the_forecast(kind, tmp_path):
    model, start, inputs = fitted(kind)
    starts = torch.tensor(start[:3]) * torch.tensor([1, 0.5, 30])[:, None, None]
    known = [] if inputs is None else [torch.tensor(inputs[:5]).expand(3, -1)[..., None]]
    torch.export.save(model.export(5, starts.shape[1]), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    expected = model.forecast(clock(model)[:5], list(starts), inputs=inputs[:5] if known else None)
    torch.testing.assert_close(program(starts, *known), expected)
    single = program(starts.float(), *(one.float() for one in known))
    torch.testing.assert_close(single[:2], expected[:2], atol=1e-4, rtol=1e-4)
