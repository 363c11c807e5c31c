"""A graph forecaster that predicts every mass of a spring network from sensors on a third of them.

python graph.py
"""

import argparse

import torch
from torch import nn

import modegraft as mg

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=300)
steps = parser.parse_args().steps
torch.manual_seed(0)

# A ring of 30 masses with a few shortcuts, each also tied to the ground.
springs = (torch.eye(30).roll(1, 0) + (torch.rand(30, 30) < 0.01)).clamp(max=1).fill_diagonal_(0)
springs = springs + springs.T
stiffness, shapes = torch.linalg.eigh(springs.sum(1).diag() - springs + 0.3 * torch.eye(30))
poles = torch.complex(-0.01 * stiffness[:4], stiffness[:4].sqrt())
sensors = torch.arange(30) % 3 == 0


def motion(count, t):
    """The four slowest modes from random starts, and what the noisy sensors read."""
    amplitudes = torch.randn(count, 1, 4, dtype=torch.cfloat) * (t[:, None] * poles).exp()
    truth = 4 * amplitudes.real @ shapes[:, :4].T
    return truth, (truth + 0.02 * torch.randn_like(truth)) * sensors


class Forecaster(nn.Module):
    """Message passing spreads the readings over the graph, and the bottleneck carries them on."""

    def __init__(self, bottleneck):
        super().__init__()
        walk = springs / springs.sum(1, keepdim=True)
        self.register_buffer("hops", torch.stack([walk.matrix_power(k) for k in range(4)]))
        self.mix = nn.Parameter(torch.ones(4, 30) / 4)
        self.bottleneck = bottleneck

    def forward(self, readings, t):
        spread = torch.einsum("kij,btj,ki->bti", self.hops, readings, self.mix)
        return self.bottleneck(spread, t)


t = 0.5 * torch.arange(600.0)
(truth, readings), (unseen, unseen_readings) = motion(32, t[:60]), motion(8, t)
noisy = truth + 0.02 * torch.randn_like(truth)
model = Forecaster(mg.ModalBottleneck.from_data(list(noisy), t[:60]))

optimizer = torch.optim.Adam(
    [{"params": [model.mix], "lr": 3e-2}, {"params": model.bottleneck.parameters(), "lr": 1e-5}]
)
for _ in range(steps):
    optimizer.zero_grad()
    (model(readings[:, :10], t[:60]) - noisy).square().mean().backward()
    optimizer.step()

with torch.no_grad():
    error = (model(unseen_readings[:, :10], t) - unseen).norm() / unseen.norm()
print(f"Relative error over 600 steps, from 10, on unseen motions: {error:.3f}")
print("Frequencies found:", *(f"{f:.4f}" for f in model.bottleneck.modes().frequency))
print("True frequencies: ", *(f"{f:.4f}" for f in poles.imag / (2 * torch.pi)))
