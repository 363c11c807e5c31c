import os
import subprocess
import sys

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import modegraft as mg

DATA = torch.randn(32, 6, 3, generator=torch.Generator().manual_seed(0))
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def learner(namespace=pl, by_hand=False, manual=False, as_dict=False):
    class Learner(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 3)
            self.automatic_optimization = not manual

        def error(self, batch):
            return (self.head(self.gru(batch[:, :-1])[0]) - batch[:, 1:]).square().mean()

        def training_step(self, batch):
            loss = self.error(batch) + (graft.penalty() if by_hand else 0)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return {"loss": loss} if as_dict else loss

        def validation_step(self, batch):
            self.error(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    torch.manual_seed(0)
    module = Learner()
    graft = mg.attach(module, "observability", total_steps=12) if by_hand else None
    return module


def run(module, namespace=pl, checkpoint=None, **options):
    options = {"max_epochs": 3, "logger": False, "enable_checkpointing": False} | options
    trainer = namespace.Trainer(**QUIET, **options)
    trainer.fit(module, DataLoader(DATA, 8), DataLoader(DATA, 8), ckpt_path=checkpoint)
    return trainer


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
@pytest.mark.parametrize(
    ("style", "options"),
    [
        ({}, {}),
        ({"as_dict": True}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        ({"manual": True}, {}),
    ],
)
def test_the_callback_equals_adding_the_penalty_by_hand(namespace, style, options):
    grafted, by_hand, plain = (learner(namespace, hand, **style) for hand in (False, True, False))
    run(grafted, namespace, callbacks=[mg.GraftCallback("observability")], **options)
    run(by_hand, namespace, **options)
    run(plain, namespace, **options)
    assert same_weights(grafted, by_hand)
    assert not same_weights(grafted, plain)
    assert not grafted.gru._forward_hooks
    assert not {"training_step", "manual_backward"} & set(vars(grafted))


def test_metrics_reach_the_logger_from_the_first_step(tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)
    run(learner(), callbacks=[mg.GraftCallback()], logger=logger, log_every_n_steps=1, max_steps=1)
    assert "observability/sigma_min" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_resuming_continues_the_schedule(tmp_path):
    whole, resumed = learner(), learner()
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    run(whole, callbacks=[mg.GraftCallback(), saver], enable_checkpointing=True, max_epochs=6)
    run(resumed, callbacks=[mg.GraftCallback()], checkpoint=tmp_path / "epoch=0.ckpt", max_epochs=6)
    assert same_weights(whole, resumed)


def test_an_exception_leaves_nothing_attached():
    module = learner()
    module.error = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run(module, callbacks=[mg.GraftCallback()], num_sanity_val_steps=0)
    assert not module.gru._forward_hooks
    assert "training_step" not in vars(module)


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
def test_the_variable_carries_options(namespace, monkeypatch):
    expected, module = learner(namespace), learner(namespace)
    run(expected, namespace, callbacks=[mg.GraftCallback(site="head", weight=2.5)])
    monkeypatch.setenv("MODEGRAFT", "observability:site=head, weight=2.5")
    run(module, namespace)
    assert same_weights(module, expected)


def test_the_variable_gives_way_to_a_callback_in_the_script(monkeypatch):
    expected, module = learner(), learner()
    run(expected, callbacks=[mg.GraftCallback(weight=3)])
    monkeypatch.setenv("MODEGRAFT", "observability")
    run(module, callbacks=[mg.GraftCallback(weight=3)])
    assert same_weights(module, expected)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("observabilty", "no method"),
        ("modal", "wrap"),
        ("observability:modes", "name=value"),
        ("observability:mode=3", "options are"),
    ],
)
def test_a_wrong_variable_is_an_error(setting, cause, monkeypatch):
    monkeypatch.setenv("MODEGRAFT", setting)
    with pytest.raises(mg.InputError, match=cause):
        run(learner())


def test_unset_the_variable_imports_nothing():
    script = "import sys, pytorch_lightning as pl; pl.Trainer(); print('modegraft' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert output.strip().endswith("False")
