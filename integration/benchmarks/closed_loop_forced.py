"""Forced nonlinear systems with one noisy sensor, beside the best linear model."""

import time

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import butter, lfilter

import modegraft as mg

STEP, FRAMES, NOISE = 0.2, 3000, 0.01


def duffing(x, f):
    return np.array([x[1], f - 0.2 * x[1] - x[0] - 0.5 * x[0] ** 3])


def pendulum(x, f):
    return np.array([x[1], 0.7 * f - 0.5 * x[1] - np.sin(x[0])])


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


def best_linear(force, values, new_force):
    """Forecasts of linear models that minimise the simulation error: rational, and long filters.

    The best is picked on the test itself, which flatters it.
    """
    forecasts = []
    for order in 1, 2, 3, 4, 6:
        # Steiglitz and McBride's iteration takes least squares to the least simulation error.
        y, u, poles = values[:, 0] - values.mean(), force[:, 0] - force.mean(), [1.0]
        for _ in range(20):
            seen, driven = (
                sliding_window_view(lfilter([1], poles, x), order + 1)[100:, ::-1] for x in (y, u)
            )
            found = np.linalg.lstsq(np.c_[-seen[:, 1:], driven], seen[:, 0])[0]
            roots = np.roots(np.r_[1, found[:order]])
            poles = np.poly(roots / np.maximum(abs(roots), 1) ** 2).real
        response = lfilter(found[order:], poles, new_force - force.mean(), axis=0)
        forecasts.append(values.mean() + response)
    # A long moving average of the input holds any stable linear response.
    for taps in 100, 200, 400:
        past = [
            sliding_window_view(np.pad(f[:, 0], (taps, 0)), taps + 1) for f in (force, new_force)
        ]
        known, new = (np.c_[windows, np.ones(FRAMES)] for windows in past)
        forecasts.append(new @ np.linalg.lstsq(known[taps:], values[taps:], 1e-4)[0])
    return forecasts


def measure(name, seed):
    rng, t = np.random.default_rng(seed), STEP * np.arange(FRAMES)
    (force, values), (new_force, truth) = record(name, rng), record(name, rng)
    values, start = (
        x + NOISE * truth.std() * rng.normal(size=x.shape) for x in (values, truth[:20])
    )
    began = time.process_time()
    model = mg.fit(values, t, inputs=force)
    seconds = time.process_time() - began

    def error(forecast):
        return float(np.sqrt(np.mean((np.asarray(forecast) - truth)[400:] ** 2)) / truth.std())

    ours = error(model.forecast(t, start, inputs=new_force))
    linear = min(map(error, best_linear(force, values, new_force)))
    return {"form": model.form, "seconds": seconds, "error": ours, "linear": linear}
