"""Nonlinear systems with known solutions, and a small fitted model of each kind."""

import math
from functools import cache

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.signal import butter, lfilter
from torch import nn

import modegraft as mg

T = 0.05 * np.arange(400)
X = np.arange(32) / 32


def solved(field, start, t):
    return solve_ivp(field, t[[0, -1]], start, t_eval=t, rtol=1e-9, atol=1e-11).y.T


def error(forecast, truth):
    return np.linalg.norm(np.asarray(forecast) - truth) / np.linalg.norm(truth)


def van_der_pol(t, x):
    return [x[1], 0.5 * (1 - x[0] ** 2) * x[1] - x[0]]


def burgers(seed, t, x=X, walls=False):
    """Cole and Hopf's closed form of u_t + u u_x = 0.02 u_xx."""
    rng, k = np.random.default_rng(seed), math.pi * np.arange(1, 4)[:, None, None] * (2 - walls)
    size = rng.uniform(-0.3, 0.3, (3, 1, 1)) * np.exp(-0.02 * k**2 * t[:, None])
    phase = k * x + rng.uniform(0, math.tau, (3, 1, 1)) * (not walls)
    return 0.04 * (size * k * np.sin(phase)).sum(0) / (1 + (size * np.cos(phase)).sum(0))


def duffing(seed):
    """The displacement of a hardening spring, under a held random force."""
    force = 2 * lfilter(*butter(2, 0.2), np.random.default_rng(seed).normal(size=1200))
    x, v, seen = 0.0, 0.0, []
    for held in force:
        seen.append(x)
        for _ in range(10):
            x += 0.01 * v
            v += 0.02 * (held - 0.3 * v - x - 0.5 * x**3)
            x += 0.01 * v
    return np.array(seen)[:, None], force


class Autoencoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2))


@cache
def swings():
    starts = np.random.default_rng(0).uniform(-2.5, 2.5, (16, 2))
    return [solved(van_der_pol, start, T[:80]) for start in starts]


@cache
def fitted(kind):
    """A model of each kind, a start for it, and its inputs."""
    torch.manual_seed(0)
    if kind == "law":
        return (
            mg.fit([burgers(i, T[:12]) for i in range(16)], T[:12], coords=X),
            burgers(99, T[:1]),
            None,
        )
    if kind in ("hidden", "forced"):
        values, force = duffing(0)
        form = "free" if kind == "forced" else "default"
        return (
            mg.fit(values, 0.2 * np.arange(1200), inputs=force, form=form),
            values[100:120],
            force[100:500],
        )
    if kind == "reference":
        values = burgers(0, T[:20])
        return mg.fit(values, T[:20], coords=X, modes=2, form=kind, steps=0), values[:8], None
    options = {"site": "1"} if kind == "site" else {}
    steps = None if kind == "polynomial" else 0
    return mg.fit(swings(), T[:80], new_host(kind), steps=steps, **options), swings()[0][:1], None


def new_host(kind):
    return (
        nn.GRU(2, 4) if kind == "encoder" else Autoencoder() if kind in ("host", "site") else None
    )


KINDS = "free", "forced", "encoder", "polynomial", "hidden", "law", "host", "site"


def clock(model):
    return model.step * np.arange(400)
