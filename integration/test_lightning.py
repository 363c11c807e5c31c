import pickle
import subprocess
import sys

import lightning.pytorch
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import modegraft as mg

DATA = torch.randn(32, 6, 3, generator=torch.Generator().manual_seed(0))
WEIGHT = 1e3
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def learner(namespace=pl, by_hand=False, manual=False, as_dict=False, lbfgs=False, critic=False):
    class Learner(namespace.LightningModule):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 3)
            self.critic = nn.Linear(3, 1)
            self.automatic_optimization = not manual

        def error(self, batch):
            return (self.head(self.gru(batch[:, :-1])[0]) - batch[:, 1:]).square().mean()

        def training_step(self, batch):
            loss = self.error(batch)
            if critic:
                self.descend(self.critic(batch).square().mean(), self.optimizers()[1])
            loss = loss + (graft.penalty() if by_hand else 0)
            if manual:
                self.descend(loss, self.optimizers()[0] if critic else self.optimizers())
            return {"loss": loss} if as_dict else loss

        def descend(self, loss, optimizer):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

        def validation_step(self, batch):
            self.error(batch)

        def configure_optimizers(self):
            own = [*self.gru.parameters(), *self.head.parameters()]
            if lbfgs:
                return torch.optim.LBFGS(own, max_iter=3, line_search_fn="strong_wolfe")
            groups = [own, self.critic.parameters()][: 1 + critic]
            return [torch.optim.Adam(group, 1e-2) for group in groups]

    torch.manual_seed(0)
    module = Learner()
    graft = mg.attach(module, total_steps=12, weight=WEIGHT) if by_hand else None
    return module


def run(module, namespace=pl, checkpoint=None, scaler=False, **options):
    options = {"max_epochs": 3, "logger": False, "enable_checkpointing": False} | options
    if scaler:
        scaled = namespace.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        options["plugins"] = [scaled]
    trainer = namespace.Trainer(**QUIET, **options)
    trainer.fit(module, DataLoader(DATA, 8), DataLoader(DATA, 8), ckpt_path=checkpoint)
    return trainer


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters(), strict=True))


SETTINGS = {
    "plain": ({}, {}),
    "accumulation": ({"as_dict": True}, {"accumulate_grad_batches": 3}),
    "clipping": ({}, {"gradient_clip_val": 0.01}),
    "bfloat16": ({}, {"precision": "bf16-mixed"}),
    "float16 with a scaler": ({}, {"scaler": True}),
    "float64": ({}, {"precision": "64-true"}),
    "LBFGS": ({"lbfgs": True}, {}),
    "manual": ({"manual": True}, {}),
    "manual with a scaler": ({"manual": True}, {"scaler": True}),
    "manual with a critic": ({"manual": True, "critic": True}, {}),
}


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callback_equals_adding_the_penalty_by_hand(namespace, setting):
    style, options = SETTINGS[setting]
    grafted, by_hand, plain = (learner(namespace, hand, **style) for hand in (False, True, False))
    callback = mg.GraftCallback("observability", weight=WEIGHT)
    run(grafted, namespace, callbacks=callback, **options)
    run(by_hand, namespace, **options)
    run(plain, namespace, **options)
    assert same_weights(grafted, by_hand)
    assert not same_weights(grafted, plain)
    assert callback.graft.regularizer.history()[-1]["step"] == 12
    assert not grafted.gru._forward_hooks
    assert not any(weight._post_accumulate_grad_hooks for weight in grafted.parameters())
    assert not {"training_step", "manual_backward"} & set(vars(grafted))


def test_a_manual_loop_that_never_takes_the_penalty_is_warned_of():
    module = learner(manual=True)
    module.manual_backward = torch.Tensor.backward
    module.error = lambda batch: module.head.weight.sum()
    with pytest.warns(mg.ModegraftWarning, match="never added"):
        run(module, callbacks=[mg.GraftCallback()])


@pytest.mark.parametrize(("every", "steps"), [(1, list(range(12))), (5, [4, 9])])
def test_fresh_metrics_reach_the_logger_whenever_it_writes(every, steps, tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)
    run(learner(), callbacks=[mg.GraftCallback()], logger=logger, log_every_n_steps=every)
    table = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    assert table.step.tolist() == steps
    assert table["observability/sigma_min"].nunique() == len(steps)


def test_metrics_can_be_monitored_after_the_first_step_and_after_each_epoch():
    trainer = run(learner(), callbacks=[mg.GraftCallback()], max_steps=1)
    assert trainer.callback_metrics["observability/sigma_min"] > 0
    callback = mg.GraftCallback()
    stopper = pl.callbacks.EarlyStopping("observability/sigma_min", patience=9, mode="max")
    trainer = run(learner(), callbacks=[callback, stopper])
    latest = callback.graft.metrics()["sigma_min"]
    assert trainer.callback_metrics["observability/sigma_min"] == pytest.approx(latest)


def test_validation_never_feeds_the_buffer():
    callback = mg.GraftCallback()
    run(learner(), callbacks=[callback], max_epochs=1, val_check_interval=1)
    assert callback.graft.metrics()["pairs"] == len(DATA) * 4


class Killer(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 22:
            raise MemoryError


@pytest.mark.parametrize("options", [{}, {"site": "head"}, {"site": "head", "form": "reference"}])
def test_a_killed_run_resumes_to_the_same_weights(options, tmp_path):
    whole, resumed, afresh = learner(), learner(), learner()
    run(whole, callbacks=[mg.GraftCallback(**options)], max_epochs=20)
    callbacks = [mg.GraftCallback(**options), pl.callbacks.ModelCheckpoint(tmp_path, "x"), Killer()]
    with pytest.raises(MemoryError):
        run(learner(), callbacks=callbacks, enable_checkpointing=True, max_epochs=20)
    saved = {"checkpoint": tmp_path / "x.ckpt", "max_epochs": 20}
    run(resumed, callbacks=[mg.GraftCallback(**options)], **saved)
    assert same_weights(whole, resumed)

    forgetful = mg.GraftCallback(**options)
    forgetful.load_state_dict = forgetful.on_load_checkpoint = lambda *_: None
    run(afresh, callbacks=[forgetful], **saved)
    assert not same_weights(whole, afresh)


def test_fitting_again_goes_on_with_the_schedule():
    parts, callback = learner(), mg.GraftCallback()
    trainer = run(parts, callbacks=[callback], max_epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(parts, DataLoader(DATA, 8))
    assert callback.graft.regularizer.history()[-1]["step"] == 12


def test_a_callback_can_be_sent_to_a_spawned_process():
    assert pickle.loads(pickle.dumps(mg.GraftCallback(weight=2))).options == {"weight": 2}


SCRIPT = """
import sys, time, torch, pytorch_lightning as pl
from modegraft_plugins.lightning import callbacks

class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.gru, self.head = torch.nn.GRU(3, 4, batch_first=True), torch.nn.Linear(4, 3)
        self.critic = torch.nn.Linear(3, 1)
    def training_step(self, batch):
        return self.head(self.gru(batch)[0]).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def fit():
    trainer = pl.Trainer(max_steps=2, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(Learner(), torch.utils.data.DataLoader(torch.randn(16, 5, 3), 8))
    return trainer.callback_metrics

assert not fit()
Learner.load_from_checkpoint(sys.argv[1], weights_only=True)
assert "modegraft" not in sys.modules

del sys.modules["modegraft_plugins"], sys.modules["modegraft_plugins.lightning"]
began = time.process_time()
from modegraft_plugins.lightning import callbacks
assert callbacks() == [] and time.process_time() - began < 0.05

import os
os.environ["MODEGRAFT"] = "observability"
sys.modules["lightning"] = None
assert fit()["observability/sigma_min"] > 0
"""


def test_a_script_without_modegraft_loads_the_checkpoint_and_can_be_switched_on(tmp_path):
    trainer = run(learner(), callbacks=[mg.GraftCallback(form="reference")])
    trainer.save_checkpoint(tmp_path / "x.ckpt")
    assert torch.load(tmp_path / "x.ckpt")["callbacks"]["GraftCallback[observability]"]
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path / "x.ckpt"], check=True)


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


def test_the_variable_can_ask_for_the_report(monkeypatch, tmp_path):
    monkeypatch.setenv("MODEGRAFT", f"observability:report={tmp_path / 'run.html'}")
    run(learner())
    assert "<img" in (tmp_path / "run.html").read_text(encoding="utf-8")


def test_the_variable_gives_way_to_a_callback_in_the_script(monkeypatch):
    expected, module = learner(), learner()
    run(expected, callbacks=[mg.GraftCallback(weight=3)])
    monkeypatch.setenv("MODEGRAFT", "observability")
    run(module, callbacks=[mg.GraftCallback(weight=3)])
    assert same_weights(module, expected)


def test_the_variable_gives_way_to_a_graft_in_the_script(monkeypatch):
    expected, module = learner(by_hand=True), learner(by_hand=True)
    run(expected)
    monkeypatch.setenv("MODEGRAFT", "observability")
    run(module)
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


@pytest.mark.parametrize("ways", [("code", "variable"), ("variable", "code"), ("both", "variable")])
def test_a_run_resumes_by_the_other_way_of_switching_on(ways, monkeypatch, tmp_path):
    def fit(way, module, **options):
        setting = f"observability:weight={WEIGHT},total_steps=36"
        monkeypatch.setenv("MODEGRAFT", "" if way == "code" else setting)
        given = [] if way == "variable" else [mg.GraftCallback(weight=WEIGHT, total_steps=36)]
        return run(module, callbacks=given, **options)

    whole, resumed, path = learner(), learner(), tmp_path / "x.ckpt"
    fit("code", whole)
    fit("variable", learner(), max_epochs=1).save_checkpoint(path)
    fit(ways[0], learner(), checkpoint=path, max_epochs=2).save_checkpoint(path)
    fit(ways[1], resumed, checkpoint=path)
    assert same_weights(whole, resumed)
