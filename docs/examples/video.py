"""A video forecaster with a modal bottleneck between a convolutional encoder and decoder.

python video.py
"""

import argparse
import math

import torch
from torch import nn

import modegraft as mg

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=600)
steps = parser.parse_args().steps
torch.manual_seed(0)


def clips(count, t):
    """Ripples on a 16 x 16 image, at 0.05 and 0.12 cycles per frame, in a saturating camera."""
    x, y = torch.meshgrid(*[math.tau * torch.arange(16) / 16] * 2, indexing="ij")
    size, phase = 0.3 + 0.7 * torch.rand(2, count, 1, 1, 1), 7 * torch.rand(2, count, 1, 1, 1)
    t = t[:, None, None]
    slow = size[0] * torch.exp(-0.003 * t) * torch.sin(x - math.tau * 0.05 * t + phase[0])
    fast = size[1] * torch.exp(-0.006 * t) * torch.sin(x + 2 * y - math.tau * 0.12 * t + phase[1])
    return torch.tanh(slow + fast)[:, :, None]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(1, 8, 4, 2, 1), nn.Flatten(), nn.Linear(512, 8))
        self.decoder = nn.Sequential(
            nn.Linear(8, 512),
            nn.Unflatten(1, (8, 8, 8)),
            nn.ConvTranspose2d(8, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.bottleneck = None

    def forward(self, frames, t):
        latents = each_frame(self.encoder, frames)
        if self.bottleneck is not None:
            latents = self.bottleneck(latents, t)
        return each_frame(self.decoder, latents)


def each_frame(layer, sequences):
    return layer(sequences.flatten(0, 1)).unflatten(0, sequences.shape[:2])


def train(known, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        batch = video[torch.randint(len(video), (4,))]
        optimizer.zero_grad()
        (model(batch[:, :known], t[:30]) - batch).square().mean().backward()
        optimizer.step()
        schedule.step()


t = torch.arange(300.0)
video, unseen, model = clips(32, t[:30]), clips(8, t), Forecaster()

# First an autoencoder, then poles from its latents, then everything together.
train(known=30, rate=3e-3)
latents = list(each_frame(model.encoder, video))
model.bottleneck = mg.ModalBottleneck.from_data(latents, t[:30], modes=2)
train(known=4, rate=3e-4)

with torch.no_grad():
    error = (model(unseen[:, :4], t) - unseen).norm() / unseen.norm()
print(f"Relative error over 300 frames, from 4, on unseen clips: {error:.3f}")
print("Cycles per frame:", *(f"{f:.4f}" for f in model.bottleneck.modes().frequency))
