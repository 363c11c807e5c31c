"""Lightning's DDP, with two gloo processes on loopback. This file is also their script."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

import modegraft as mg
from modegraft.experiments.systems import two_tone

BATCH, EPOCHS = 160, 10
CASES = {
    "encoder": {"site": "encoder"},
    "leading modes": {"site": "encoder", "modes": 1},
    "recurrent": {"site": "gru", "weight": 100},
    "reference": {"site": "encoder", "form": "reference", "samples": 32, "weight": 0.01},
    "live modes": {"site": "encoder", "form": "reference", "differentiable": True, "weight": 0.01},
    "apart": {"site": "encoder", "distributed": False},
}


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.gru = nn.Linear(12, 3), nn.GRU(3, 3, batch_first=True)
        self.double()

    def training_step(self, batch):
        states = self.encoder(batch)
        return (self.gru(states[:, :-1])[0] - states[:, 1:]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(case, devices, epochs=EPOCHS, checkpoint=None, loader=None, stop=None):
    """Batches are too large to enter the buffer whole, so the ranks must also draw alike."""
    frames = two_tone(3 * BATCH, 6, torch.Generator().manual_seed(0)).double()
    # Lightning would deal shuffled examples, and a single process must see the same batches.
    sampler = torch.utils.data.DistributedSampler(frames, devices, rank(), shuffle=False)
    module, callback = Learner(), mg.GraftCallback(total_steps=3 * EPOCHS, **CASES[case])
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy="ddp" if devices > 1 else "auto",
        max_epochs=epochs,
        callbacks=[callback],
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = loader or DataLoader(frames, BATCH // devices, sampler=sampler)
    trainer.fit(module, loader, ckpt_path=checkpoint)
    if stop:
        trainer.save_checkpoint(stop)
    modes = callback.graft.modes()[["frequency", "decay_rate"]].to_numpy()
    weights = nn.utils.parameters_to_vector(module.parameters()).detach()
    return {"weights": weights, "modes": torch.tensor(modes)}


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


def main(folder):
    found = {case: fit(case, 2) for case in CASES}
    fit("encoder", 2, epochs=6, stop=folder / "stopped.ckpt")
    found["resumed"] = fit("encoder", 2, checkpoint=folder / "stopped.ckpt")
    frames = two_tone(24, 4 + rank(), torch.Generator().manual_seed(rank())).double()
    for case in "encoder", "reference":
        uneven = DataLoader(frames[: 3 + 21 * rank()], 1 + 7 * rank())
        found[f"uneven {case}"] = fit(case, 2, loader=uneven)
    torch.save(found, folder / f"{rank()}.pt")
    torch.distributed.barrier()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    local = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, folder]
    subprocess.run(command, env=os.environ | local, cwd=folder, check=True, timeout=600)
    return [torch.load(folder / f"{index}.pt") for index in range(2)]


@pytest.mark.parametrize("case", [case for case in CASES if case != "apart"])
def test_two_processes_agree_with_one_on_the_same_batches(ranks, case):
    torch.testing.assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)
    torch.testing.assert_close(ranks[0][case], fit(case, 1), rtol=1e-6, atol=1e-8)


def test_ranks_that_do_not_pool_their_states_disagree(ranks):
    assert not torch.allclose(ranks[0]["apart"]["modes"], ranks[1]["apart"]["modes"])
    assert (ranks[0]["apart"]["weights"] - ranks[0]["encoder"]["weights"]).abs().max() > 1e-5


def test_every_rank_resumes_from_the_one_checkpoint(ranks):
    for found in ranks:
        torch.testing.assert_close(found["resumed"], found["encoder"], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["uneven encoder", "uneven reference"])
def test_ranks_may_hold_batches_of_other_sizes_and_lengths(ranks, case):
    torch.testing.assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
