"""A graft as the ``regularizer`` of neuraloperator's own Trainer."""

import pytest
import torch
from neuralop import LpLoss, Trainer
from neuralop.layers.spectral_convolution import SpectralConv
from neuralop.models import FNO
from torch.utils.data import DataLoader

import modegraft as mg

pytestmark = pytest.mark.filterwarnings("ignore:.*unexpected keyword:UserWarning")

FRAMES = torch.randn(16, 1, 16, generator=torch.Generator().manual_seed(0)).cumsum(2) / 4
SAMPLES = [{"x": frame, "y": frame.roll(1, 1)} for frame in FRAMES]
OPTIONS = {"total_steps": 60, "weight": 1e4}


def operator():
    torch.manual_seed(0)
    return FNO(n_modes=(8,), in_channels=1, out_channels=1, hidden_channels=4, n_layers=1)


def train(model, graft, epochs=3, first=0, loader=None, rate=1e-3, **options):
    optimizer, loader = torch.optim.SGD(model.parameters(), rate), loader or DataLoader(SAMPLES, 4)
    trainer = Trainer(model=model, n_epochs=epochs)
    trainer.start_epoch = first
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, 1)
    tests = {"test": DataLoader(SAMPLES, 8)}
    return trainer.train(loader, tests, optimizer, scheduler, graft, LpLoss(d=1), **options)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def test_the_trainer_equals_adding_the_penalty_by_hand():
    grafted, by_hand, plain = operator(), operator(), operator()
    graft = mg.attach(grafted, **OPTIONS)
    assert train(grafted, graft)["avg_lasso_loss"] > 0
    train(plain, None)
    own, optimizer = mg.attach(by_hand, **OPTIONS), torch.optim.SGD(by_hand.parameters(), 1e-3)
    for batch in [*DataLoader(SAMPLES, 4)] * 3:
        optimizer.zero_grad()
        (LpLoss(d=1)(by_hand(batch["x"]), batch["y"]) + 4 * own.penalty()).backward()
        optimizer.step()
    assert torch.equal(weights(grafted), weights(by_hand))
    assert not torch.equal(weights(grafted), weights(plain))
    assert graft.regularizer.history() == own.regularizer.history()


def test_the_weight_does_not_depend_on_the_batch_size():
    def moved(copies, weight):
        model, loader = operator(), DataLoader(SAMPLES * copies, 16 * copies)
        train(model, mg.attach(model, weight=weight), 1, loader=loader, rate=1e-2 / copies)
        return weights(model)

    effect = (moved(1, 1e4) - moved(1, 0)).norm()
    assert (moved(3, 1e4) - moved(1, 1e4)).norm() < 0.01 * effect


@pytest.mark.parametrize("form", ["default", "reference"])
def test_saving_and_resuming_gives_the_same_weights(form, tmp_path):
    whole, stopped, resumed = operator(), operator(), operator()
    options = OPTIONS if form == "default" else {"form": form}
    train(whole, mg.attach(whole, **options), 4)
    train(stopped, mg.attach(stopped, **options), 2, save_every=1, save_dir=tmp_path)
    graft = mg.attach(resumed, **options)
    # With or without a graft, the Trainer needs these allowed, and repeats the epoch that it saved.
    with torch.serialization.safe_globals([torch._C._nn.gelu, SpectralConv]):
        train(resumed, graft, 4, first=2, resume_from_dir=tmp_path)
    assert torch.equal(weights(whole), weights(resumed))
    assert graft.regularizer.history()[-1]["step"] == 16
    assert torch.equal(weights(FNO.from_checkpoint(tmp_path, "model")), weights(stopped))


def test_a_wrapped_operator_is_its_own_regularizer():
    values = [torch.stack([frame.roll(shift, 1) for shift in range(6)]) for frame in FRAMES]
    given, by_hand, plain = (
        mg.wrap(operator(), values, range(6), site="projection") for _ in range(3)
    )
    assert train(given, given, 1)["avg_lasso_loss"] > 0
    train(plain, None, 1)
    optimizer = torch.optim.SGD(by_hand.parameters(), 1e-3)
    for batch in DataLoader(SAMPLES, 4):
        optimizer.zero_grad()
        (LpLoss(d=1)(by_hand(batch["x"]), batch["y"]) + 4 * by_hand.penalty()).backward()
        optimizer.step()
    assert torch.equal(weights(given), weights(by_hand))
    assert not torch.equal(weights(given), weights(plain))
