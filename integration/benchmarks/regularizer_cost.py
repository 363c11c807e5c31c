"""What the default form adds to the time of a training step.

python integration/benchmarks/regularizer_cost.py
"""

import time

import torch
from neuralop.models import FNO
from torch import nn

import modegraft as mg
from modegraft.experiments.systems import two_tone

STEPS = 300


def encoder():
    layers = nn.Linear(12, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 16)
    return nn.Sequential(*layers)


def operator():
    return FNO(n_modes=(12, 12), in_channels=1, out_channels=1, hidden_channels=16)


def added_time(make, frames, site):
    """Seconds per plain step, and the share that a graft adds. The two models take turns."""
    models, seconds = [make(), make()], [0.0, 0.0]
    graft = mg.attach(models[1], site=site, total_steps=STEPS)
    optimizers = [torch.optim.Adam(model.parameters(), 1e-4) for model in models]
    for _ in range(STEPS):
        for index, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            began, output = time.process_time(), model(frames)
            loss = ((output[0] if isinstance(output, tuple) else output) - 1).square().mean()
            optimizer.zero_grad()
            (loss + graft.penalty() if index else loss).backward()
            optimizer.step()
            seconds[index] += time.process_time() - began
    return seconds[0] / STEPS, seconds[1] / seconds[0] - 1


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    series = two_tone(64, 32, torch.Generator().manual_seed(0))
    cases = {
        "MLP encoder, 512 wide, 64 windows of 16": (encoder, series[:, :16], ""),
        "GRU, 128 wide, 64 windows of 32": (
            lambda: nn.GRU(12, 128, batch_first=True),
            series,
            None,
        ),
        "FNO, 8 fields of 32 x 32": (operator, torch.randn(8, 1, 32, 32), None),
    }
    for name, case in cases.items():
        step, share = added_time(*case)
        print(f"| {name} | {1000 * step:.0f} ms | {share:.0%} |")
