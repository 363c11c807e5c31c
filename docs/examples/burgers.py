"""Forecast viscous Burgers from its first frame, with an FNO as it is and wrapped.

    python burgers.py burgers.npz

The data is from the NeuralOperator developers (github.com/neuraloperator/neuraloperator, MIT
licence). The file holds `train` and `test`, each (trajectories, 17 frames, 16 points).
"""

import argparse
import math
import time

import numpy as np
import torch
from neuralop.models import FNO

import modegraft as mg

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file")
parser.add_argument("--steps", type=int)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

data = np.load(options.file)
train, test = (torch.tensor(data[split])[:, :, None] for split in ("train", "test"))
t = np.arange(17) / 16


def new_fno():
    torch.manual_seed(options.seed)
    return FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=32, n_layers=3)


def rollout(step, frame, count):
    frames = [frame]
    for _ in range(count):
        frames.append(step(frames[-1]))
    return torch.stack(frames, dim=1)


def error(forecast):
    """Relative L2 error of each test trajectory, averaged."""
    return float(((forecast - test).flatten(1).norm(dim=1) / test.flatten(1).norm(dim=1)).mean())


def baseline(residual, seconds):
    """The host alone, trained for as long. Single steps at this rate suit it best."""
    fno, mean, spread = new_fno(), train.mean(), train.std()

    def step(u):
        output = spread * fno((u - mean) / spread)
        return u + 0.1 * output if residual else mean + output

    optimizer = torch.optim.Adam(fno.parameters(), betas=(0.9, 0.99), eps=1e-16)
    began = time.perf_counter()
    while (progress := (time.perf_counter() - began) / seconds) < 1:
        rate = 3e-3 * min(progress * 100, 1) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = rate
        frames = torch.randint(16, (32, 1)) + torch.arange(2)
        target = train[torch.randint(len(train), (32, 1)), frames]
        optimizer.zero_grad()
        (step(target[:, 0]) - target[:, 1]).square().mean().log().backward()
        optimizer.step()
    with torch.no_grad():
        return rollout(step, test[:, 0], 16)


host, began = new_fno(), time.perf_counter()
model = mg.fit(list(train), t, host=host, steps=options.steps, seed=options.seed)
seconds = time.perf_counter() - began

print(model.choice)
print(f"Relative error on {len(test)} test trajectories, after {seconds:.0f} s of training each")
print(f"  wrapped FNO   {error(model.forecast(t, start=list(test[:, :1]))):.4f}")
print(f"  FNO           {error(baseline(False, seconds)):.4f}")
print(f"  residual FNO  {error(baseline(True, seconds)):.4f}")
print(f"  first frame   {error(test[:, :1]):.4f}")
