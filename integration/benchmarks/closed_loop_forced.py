"""Forced nonlinear systems with one noisy sensor, beside the best linear model."""

import numpy as np
from scipy.signal import butter, lfilter

STEP, FRAMES, NOISE = 0.2, 4000, 0.01


def duffing(x, f):
    return np.array([x[1], f - 0.2 * x[1] - x[0] - 0.5 * x[0] ** 3])


def pendulum(x, f):
    return np.array([x[1], 0.9 * f - 0.5 * x[1] - np.sin(x[0])])


def two_masses(x, f):
    spring = (x[2] - x[0]) + 0.5 * (x[2] - x[0]) ** 3
    return np.array([x[1], spring - x[0] - 0.3 * x[1], x[3], f - spring - 0.3 * x[3]])


def tanks(x, f):
    flows = np.sqrt(np.maximum(x + 1, 1e-3)) - 1
    return np.array([flows[1] - flows[0], f - flows[1]])


SYSTEMS = {
    "Duffing": (duffing, 2),
    "pendulum": (pendulum, 2),
    "two masses": (two_masses, 4),
    "tanks": (tanks, 2),
}


def record(name, rng):
    """A low-pass random input, and the first entry of the state."""
    field, size = SYSTEMS[name]
    force = lfilter(*butter(2, 0.15), rng.normal(size=FRAMES + 100))
    force, state, seen, h = 0.6 * force / force.std(), np.zeros(size), [], STEP / 2
    for held in force:
        seen.append(state[0])
        for _ in range(2):
            a = field(state, held)
            b = field(state + h / 2 * a, held)
            c = field(state + h / 2 * b, held)
            state = state + h / 6 * (a + 2 * b + 2 * c + field(state + h * c, held))
    return force[100:, None], np.array(seen)[100:, None]
