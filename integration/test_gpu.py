"""A GPU gives what the CPU gives: for every host, trainer and kind of model."""

import copy

import neuralop
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from closed_loops import KINDS, X, burgers, clock, fitted, new_host, swings
from closed_loops import T as TIMES
from host_cases import BATCH, HOSTS, QUIET, RATE, Learner, T, moved
from torch.utils.data import DataLoader

import modegraft as mg
from modegraft.testing import check_adapter, check_wrapping

GPU = "cuda"
STEPS = 4
SILENT = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def agree(there, here, share=1e-4):
    there, here = (torch.as_tensor(x).detach().cpu() for x in (there, here))
    assert there.shape == here.shape
    assert (there - here).norm() <= share * here.norm()


def change(learner, **more):
    """Of the weights, in a loop with the regularizer."""
    start, optimizer = learner.weights(), learner.configure_optimizers()
    graft = mg.attach(learner, **learner.options | more)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (learner.training_step(learner.x) + graft.penalty()).backward()
        optimizer.step()
    return learner.weights() - start, graft


@pytest.mark.parametrize("form", [{}, {"form": "reference", "weight": 1}])
@pytest.mark.parametrize("name", HOSTS)
def test_the_regularizer_trains_a_host_alike(name, form):
    (here, own), (there, graft) = (
        change(Learner(name, "regularizer", device), **form) for device in ("cpu", GPU)
    )
    agree(there, here, 0.01)
    assert graft.metrics()["latent_scale"] == pytest.approx(own.metrics()["latent_scale"], 0.01)


@pytest.mark.parametrize("name", HOSTS)
def test_a_wrapped_host_trains_alike_and_loads_on_either(name, tmp_path):
    here, there = (Learner(name, "bottleneck", device) for device in ("cpu", GPU))
    agree(change(there)[0], change(here)[0], 0.01)
    there.model.save(tmp_path / "model")
    case = HOSTS[name]
    for device, learner in ("cpu", here), (GPU, there):
        more = {key: learner.options[key] for key in {"processor"} & set(case.options)}
        loaded = mg.load(tmp_path / "model", host=case.make().to(device), **more)
        output = case.run(loaded, learner.x)
        assert output.device.type == device
        agree(output, there(there.x), 1e-3)


@pytest.mark.parametrize("name", HOSTS)
def test_the_contracts_hold(name):
    case = HOSTS[name]
    values, options = case.values().to(GPU), {k: moved(v, GPU) for k, v in case.options.items()}
    host, x = case.build().to(GPU), case.given(values)
    check_adapter(host, lambda: case.run(host, x), **options, **case.attach)
    for role in "forcing", "encoder":
        given = options | case.wrap | {"role": role}
        check_wrapping(host, lambda model: case.run(model, x), list(values), T, **given)


@pytest.mark.parametrize("method", ["regularizer", "bottleneck"])
@pytest.mark.parametrize("name", HOSTS)
def test_lightning_moves_a_model_there_and_back(name, method, tmp_path):
    learner = Learner(name, method)
    start, callback = learner.weights(), mg.GraftCallback(**learner.options)
    trainer = pl.Trainer(
        accelerator=GPU, max_epochs=1, callbacks=callback, default_root_dir=tmp_path, **SILENT
    )
    trainer.fit(learner, DataLoader([learner.x] * STEPS, None))
    agree(learner.weights() - start, change(Learner(name, method))[0], 0.01)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", ["GRU", "NeuralODE, fixed step"])
@pytest.mark.parametrize("method", ["regularizer", "bottleneck"])
def test_mixed_precision_trains_nearly_alike(name, method, precision):
    def trained(precision):
        learner = Learner(name, method)
        start, callback = learner.weights(), mg.GraftCallback(**learner.options | {"weight": 1})
        options = {"precision": precision, "enable_checkpointing": False} | SILENT
        trainer = pl.Trainer(accelerator=GPU, max_epochs=1, callbacks=callback, **options)
        trainer.fit(learner, DataLoader([learner.x] * 40, None))
        return learner.weights() - start

    agree(trained(precision), trained("32"), 0.25)


@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("form", [{}, {"form": "reference", "weight": 1}])
def test_a_run_resumes_on_another_device(devices, form, tmp_path):
    def trained(device, epochs, checkpoint=None):
        learner = Learner("GRU", "regularizer")
        start, callback = learner.weights(), mg.GraftCallback(**learner.options | form)
        options = {"max_epochs": epochs, "enable_checkpointing": False} | SILENT
        trainer = pl.Trainer(accelerator=device, callbacks=callback, **options)
        trainer.fit(learner, DataLoader([learner.x] * 20, None), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
        return learner.weights() - start

    unbroken = trained("cpu", 2)
    trained(devices[0], 1)
    agree(trained(devices[1], 2, tmp_path / "run.ckpt"), unbroken, 0.01)


@pytest.mark.parametrize("method", ["regularizer", "bottleneck"])
def test_neuralops_trainer_trains_alike(method):
    def trained(device):
        learner = Learner("FNO, 2-D", method)
        start, optimizer = learner.weights(), torch.optim.SGD(learner.parameters(), RATE / BATCH)
        graft = mg.attach(learner, **learner.options) if method == "regularizer" else learner.model
        neuralop.Trainer(model=learner.model, n_epochs=1, device=device).train(
            DataLoader([{"x": learner.x, "y": learner.x}] * STEPS, None),
            {},
            optimizer,
            torch.optim.lr_scheduler.ConstantLR(optimizer, 1),
            regularizer=graft,
            training_loss=lambda output, **_: BATCH * (output - 0.5).square().mean(),
        )
        return learner.weights() - start

    agree(trained(GPU), trained("cpu"), 0.01)


@pytest.mark.parametrize("dictionary", ["linear", "polynomial", "fourier", "rbf"])
def test_a_graft_reports_alike(dictionary, tmp_path):
    own, graft = (
        change(Learner("GRU", "regularizer", device), dictionary=dictionary, weight=1)[1]
        for device in ("cpu", GPU)
    )
    agree(graft.modes().frequency.tolist(), own.modes().frequency.tolist(), 0.01)
    graft.report(tmp_path / "graft.html")
    assert "<img" in (tmp_path / "graft.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "options",
    [{}, {"form": "host"}, {"role": "forcing"}, {"role": "encoder"}, {"site": "projection"}],
)
@pytest.mark.parametrize(("device", "accelerator"), [(GPU, GPU), ("cpu", GPU), (GPU, "cpu")])
def test_fit_trains_alike_and_leaves_the_host_where_it_was(options, device, accelerator):
    values = torch.tensor(np.stack([burgers(i, TIMES[:12]) for i in range(17)]))[:, :, None].float()

    def forecast(device, accelerator):
        host, trainer = HOSTS["FNO, 1-D"].build().to(device), {"accelerator": accelerator}
        given, trainer = list(values[1:].to(device)), trainer | QUIET["trainer"]
        model = mg.fit(given, TIMES[:12], host, steps=8, trainer=trainer, **options)
        assert {weight.device.type for weight in model.parameters()} == {device}
        return model.forecast(TIMES[:12], values[0, :1].to(device))

    agree(forecast(device, accelerator), forecast("cpu", "cpu"), 0.02)


@pytest.mark.parametrize("accelerator", [GPU, "cpu"])
def test_fit_leaves_the_gpus_random_stream_alone(accelerator):
    torch.cuda.manual_seed(5)
    stream, trainer = torch.cuda.get_rng_state(), QUIET["trainer"] | {"accelerator": accelerator}
    mg.fit(swings(), TIMES[:80], new_host("host"), role="forcing", steps=4, trainer=trainer)
    assert torch.equal(torch.cuda.get_rng_state(), stream)


def test_the_reference_form_trains_alike():
    def forecast(accelerator):
        options = {
            "modes": 2,
            "steps": 8,
            "trainer": QUIET["trainer"] | {"accelerator": accelerator},
        }
        model = mg.fit(burgers(0, TIMES[:20]), TIMES[:20], coords=X, form="reference", **options)
        return model.forecast(TIMES[:20])

    agree(forecast(GPU), forecast("cpu"), 0.02)


def pair(kind):
    model, start, inputs = fitted(kind)
    inputs = None if inputs is None else inputs[:30]
    return model, copy.deepcopy(model).to(GPU), start, inputs


@pytest.mark.parametrize("pace", [1, 0.7])
@pytest.mark.parametrize("kind", [*KINDS, "reference"])
def test_a_moved_model_forecasts_alike(kind, pace):
    here, there, start, inputs = pair(kind)
    t = pace * clock(here)[:30]
    expected, forecast = (model.forecast(t, start, inputs=inputs) for model in (here, there))
    assert forecast.device.type == GPU
    agree(forecast, expected)
    agree(torch.stack([*there.stream(t, start, inputs=inputs)]), expected)
    assert there.bound(start, t, inputs) == pytest.approx(here.bound(start, t, inputs), rel=1e-4)
    gaps = [np.where(np.arange(start.size).reshape(start.shape) == 1, np.nan, start), start]
    several = None if inputs is None else [inputs] * 2
    agree(*(model.forecast(t, gaps, inputs=several) for model in (there, here)), 1e-3)


@pytest.mark.parametrize("kind", [*KINDS, "reference"])
def test_a_moved_model_is_read_and_saved_alike(kind, tmp_path):
    here, there, start, inputs = pair(kind)
    agree(there.shapes(), here.shapes())
    assert there.modes().to_string() == here.modes().to_string()
    agree(there.held_out().to_numpy(float), here.held_out().to_numpy(float))
    there.report(tmp_path / "fit.html")
    there.save(tmp_path / "model")
    loaded, t = mg.load(tmp_path / "model", host=new_host(kind)), clock(here)[:30]
    agree(*(model.forecast(t, start, inputs=inputs) for model in (loaded, here)))


@pytest.mark.parametrize("kind", ["hidden", "forced", "reference"])
def test_a_moved_model_resumes_its_own_record(kind):
    here, there, _, inputs = pair(kind)
    agree(*(model.forecast(clock(here)[:30], inputs=inputs) for model in (there, here)))


@pytest.mark.parametrize(
    "options", [{"form": "free"}, {}, {"form": "reference", "modes": 2, "steps": 0}]
)
def test_a_moved_model_reaches_other_points(options):
    values = [burgers(i, TIMES[:12]) for i in range(16)]
    here, points = mg.fit(values, TIMES[:12], coords=X, **options), np.linspace(0.1, 0.9, 40)
    there = copy.deepcopy(here).to(GPU)
    agree(there.shapes(points), here.shapes(points), 1e-3)
    for start in values[0][:8], burgers(0, TIMES[:8], points):
        agree(*(model.forecast(TIMES[:12], start, points) for model in (there, here)), 1e-3)


@pytest.mark.parametrize("options", [{}, {"role": "encoder"}, {"site": "projection"}])
def test_a_wrapped_operator_runs_at_another_resolution(options):
    values = [torch.tensor(burgers(i, TIMES[:12]))[:, None].float() for i in range(16)]
    here = mg.wrap(HOSTS["FNO, 1-D"].build(), values, TIMES[:12], **options)
    x = torch.tensor(burgers(0, TIMES[:2], np.arange(48) / 48))[:, None].float()
    agree(copy.deepcopy(here).to(GPU)(x.to(GPU)), here(x), 1e-3)


@pytest.mark.parametrize("kind", ["free", "polynomial"])
def test_a_moved_model_exports_alike(kind):
    here, there, start, _ = pair(kind)
    x = torch.tensor(np.stack([swings()[i][:1] for i in range(3)]))
    agree(there.export(5).module()(x.to(GPU)), here.export(5).module()(x))
    if kind == "free":
        agree(there.state_space(start)[1], here.state_space(start)[1])


def test_the_layer_has_the_same_output_and_gradient():
    here, t = mg.ModalBottleneck(4, 3, inputs=2), torch.arange(300.0)
    start, inputs, results = torch.randn(5, 2, 4), torch.randn(5, 300, 2), []
    for layer, device in (copy.deepcopy(here).to(GPU), GPU), (here, "cpu"):
        (output := layer(start.to(device), t, inputs.to(device))).square().mean().backward()
        results.append([output, *(p.grad for p in layer.parameters() if p.grad is not None)])
    for one, other in zip(*results, strict=True):
        agree(one, other, 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forecast_waits_for_the_gpu_by_the_block_not_the_step(kind):
    _, model, start, _ = pair(kind)

    def waits(count):
        inputs = fitted(kind)[2]
        inputs = None if inputs is None else inputs[:count]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as caught:
                model.forecast(clock(model)[:count], start, inputs=inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    blocks = 0 if model.loop is None else 160 // 8 if model.link else 3
    assert waits(200) <= waits(40) + 3 * blocks
