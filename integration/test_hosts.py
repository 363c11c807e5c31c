"""Every cell of the table in docs/hosts.md: each host, by each method, under each trainer."""

import copy
import math
import re
from functools import cache
from pathlib import Path

import neuralop
import pytest
import pytorch_lightning as pl
import torch
from host_cases import BATCH, HOSTS, QUIET, RATE, STEPS, Learner, T
from torch.utils.data import DataLoader

import modegraft as mg
from modegraft.testing import check_adapter, check_wrapping

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

METHODS = "regularizer", "bottleneck"
TRAINERS = "own loop", "callback", "variable", "neuralop.Trainer", "fit"


@cache
def own_loop(name, method, regularized):
    learner = Learner(name, method)
    start, optimizer = learner.weights(), learner.configure_optimizers()
    graft = mg.attach(learner, **learner.options) if regularized else None
    for _ in range(STEPS):
        optimizer.zero_grad()
        (learner.training_step(learner.x) + (graft.penalty() if graft else 0)).backward()
        optimizer.step()
    assert method == "bottleneck" or graft is None or graft.metrics()["pairs"] > 0
    return learner.weights() - start


def under_lightning(learner, callbacks):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=callbacks, enable_checkpointing=False, **quiet
    )
    trainer.fit(learner, DataLoader([learner.x] * STEPS, None))
    assert trainer.callback_metrics["observability/latent_scale"] > 0


def under_callback(learner, monkeypatch):
    under_lightning(learner, [mg.GraftCallback("observability", **learner.options)])


def under_variable(learner, monkeypatch):
    # A processor is no text. It changes the modes that are reported, and not the penalty.
    listed = [f"{key}={value}" for key, value in learner.options.items() if key != "processor"]
    monkeypatch.setenv("MODEGRAFT", "observability:" + ",".join(listed))
    under_lightning(learner, [])


def under_neuralop(learner, monkeypatch):
    wrapped = isinstance(learner.model, mg.ModalModel)
    graft = None if wrapped else mg.attach(learner, **learner.options)
    model = learner.model if learner.case.takes_samples else learner
    optimizer = torch.optim.SGD(model.parameters(), RATE / BATCH)
    neuralop.Trainer(model=model, n_epochs=1).train(
        DataLoader([{"x": learner.x, "y": learner.x}] * STEPS, None),
        {},
        optimizer,
        torch.optim.lr_scheduler.ConstantLR(optimizer, 1),
        regularizer=graft,
        training_loss=lambda output, **_: BATCH * learner.error(output),
    )


def check_fit(name, method):
    case = HOSTS[name]
    host, values, trained = case.build(), case.values(), []
    for weight in host.parameters():
        weight.register_hook(
            lambda gradient: trained.append(gradient is not None and gradient.any())
        )
    # fit trains the base model of a UQNO.
    site = {"site": "base_model"} if name == "UQNO" else case.attach
    graft = mg.attach(host, **case.options, **site) if method == "regularizer" else None
    model = mg.fit(
        list(values), T, host, steps=STEPS, role="forcing", **QUIET, **case.options, **case.wrap
    )
    assert any(trained)
    assert graft is None or graft.metrics()["latent_scale"] > 0
    forecast = model.forecast(T, list(values[:, :3]))
    assert (forecast - values).norm() < 0.6 * (values[:, 2:3] - values)[:, 3:].norm()


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", HOSTS)
def test_cell(name, method, trainer, monkeypatch):
    if trainer == "fit":
        return check_fit(name, method)
    by_hand = own_loop(name, method, True)
    effect = (by_hand - own_loop(name, method, False)).norm()
    if trainer == "own loop":
        assert 0 < effect < math.inf
        return None
    if (method, trainer) == ("bottleneck", "neuralop.Trainer"):
        by_hand = own_loop(name, method, False)
        effect = by_hand.norm()
    learner = Learner(name, method)
    start = learner.weights()
    train = {"callback": under_callback, "variable": under_variable}.get(trainer, under_neuralop)
    train(learner, monkeypatch)
    assert (learner.weights() - start - by_hand).norm() < 0.01 * effect


@pytest.mark.parametrize("name", HOSTS)
def test_the_contract_for_attach(name):
    case = HOSTS[name]
    host, x = case.build(), case.given(case.values())
    check_adapter(host, lambda: case.run(host, x), **case.options, **case.attach)


@pytest.mark.parametrize("role", ["forcing", "encoder"])
@pytest.mark.parametrize("name", HOSTS)
def test_the_contract_for_wrap(name, role):
    case = HOSTS[name]
    values, options = case.values(), case.options | case.wrap | {"role": role}
    x = case.given(values)
    check_wrapping(case.build(), lambda model: case.run(model, x), list(values), T, **options)


@pytest.mark.parametrize("name", HOSTS)
def test_a_wrapped_host_can_be_copied_saved_and_loaded(name, tmp_path):
    learner = Learner(name, "bottleneck")
    learner.training_step(learner.x).backward()
    torch.optim.Adam(learner.parameters(), 0.1).step()
    case, output = learner.case, learner(learner.x)
    learner.model.save(tmp_path / "model.safetensors")
    processor = {key: value for key, value in case.options.items() if key == "processor"}
    loaded = mg.load(tmp_path / "model.safetensors", host=case.make(), **processor)
    for twin in copy.deepcopy(learner.model), loaded:
        assert torch.equal(case.run(twin, learner.x), output)


def test_the_manuals_table_is_what_is_tested():
    page = (Path(__file__).parents[1] / "docs" / "hosts.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Host \| Own loop.*?\n\n", page, re.DOTALL | re.MULTILINE)[0]
    head, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        for line in table.strip().splitlines()
    )
    methods = {"R": "regularizer", "B": "bottleneck"}
    listed = {
        (row[0], methods[letter], trainer.lower())
        for row in rows
        for trainer, cell in zip(head[1:], row[1:], strict=True)
        for letter in cell.split()
    }
    assert listed == {(n, m, t.lower()) for n in HOSTS for m in METHODS for t in TRAINERS}
