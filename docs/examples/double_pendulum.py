"""Train a torchdyn neural ODE on a measured double pendulum, with and without the regularizer.

    python double_pendulum.py DoublePendulumDataForParameterEstimation.mat

The data is from K. Kaheman, U. Fasel, J. J. Bramburger, B. Strom, J. N. Kutz and S. L. Brunton
(github.com/dynamicslab/MultiArm-Pendulum, MIT licence): one 80 s swing, sampled at 1 kHz, with
two angles and their velocities.

The ODE's state is the data itself, so it cannot collapse and the two errors are nearly equal. What
the graft adds here is the model's Koopman frequencies.
"""

import argparse

import numpy as np
import torch
from scipy.io import loadmat
from torch import nn
from torchdyn.core import NeuralODE

import modegraft as mg

DT = 0.02
SMALL_SWING = 0.909, 2.013  # Hz, from the published masses and lengths

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file")
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

data = loadmat(options.file)
swing = np.concatenate([*data["Y_id"].flat, *data["Y_vad"].flat], axis=1).T[::20]
swing = torch.tensor(swing - [np.pi, np.pi, 0, 0], dtype=torch.float32)
training, held_out = swing[2000:3500], swing[3500:]  # 40 to 70 s, and the last 10 s
scale = training.std(0)
training, held_out = training / scale, held_out / scale


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))

    def forward(self, t, x, args=None):
        return 5 * self.linear(x) + self.mlp(x)


def train(regularize):
    torch.manual_seed(options.seed)
    node = NeuralODE(Field(), solver="rk4", return_t_eval=False)
    graft = mg.attach(node, "observability", total_steps=options.steps) if regularize else None
    windows, t_span = training.unfold(0, 6, 1).permute(2, 0, 1), DT * torch.arange(6)
    optimizer = torch.optim.Adam(node.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in range(options.steps):
        target = windows[:, torch.randint(windows.shape[1], (128,))]
        loss = (node(target[0], t_span) - target).square().mean()
        if graft:
            loss = loss + graft.penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        target = held_out.unfold(0, 251, 25).permute(2, 0, 1)
        forecast = node(target[0], DT * torch.arange(251))
    return graft, float((forecast - target).norm() / target.norm())


graft, error = train(regularize=True)
print("Relative error of 5 s forecasts on the last 10 s")
print(f"  neural ODE                   {train(regularize=False)[1]:.4f}")
print(f"  neural ODE with regularizer  {error:.4f}")
print("Koopman frequencies in Hz:", *(f"{f:.3f}" for f in graft.modes().frequency))
print("Small-swing values in Hz: ", *SMALL_SWING)
