"""``fit`` with its defaults: public data, interval coverage, pure noise and short records.

MODEGRAFT_DATA=... python integration/benchmarks/identification.py [PART ...]
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal

import modegraft as mg

COLUMNS = ["frequency", "damping_ratio", "trusted", "note"]


def load(name):
    return dict(np.load(Path(os.environ["MODEGRAFT_DATA"], name, f"{name}.npz")))


def relative(forecast, truth):
    """Relative to the truth's fluctuation about its mean in time."""
    return np.linalg.norm(np.asarray(forecast) - truth) / np.linalg.norm(truth - truth.mean(0))


def beam_camera():
    """Bending from frame 75, after the blow, to the end."""
    data = load("beam_camera")
    values = data["displacement"][75:, :, 0]
    table = mg.fit(values, np.arange(len(values)) * data["dt"]).modes()
    return table[table.frequency > 400][COLUMNS]


def beam_frf():
    """The first 4,000 samples of six impulse responses at the second accelerometer."""
    data = load("beam_frf")
    values = np.fft.irfft(np.pad(data["H1"][:, 1], ((0, 0), (1, 0)))).T[:4000]
    table = mg.fit(values, np.arange(4000) / (2 * data["freq"][-1])).modes()
    return table[table.frequency < 4500][COLUMNS]


def cylinder_wake(seeds=5):
    """200 noisy frames from t = 220 on a random 5% of the nodes, and the 600 frames after them."""
    data, rows = load("cylinder_wake"), []
    seen, ahead = slice(2200, 2400), slice(2400, 3000)

    def field(frames, nodes):
        return data["base"][nodes] + np.tensordot(data["a"][frames], data["modes"][:, nodes], 1)

    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        fitted, others = np.split(rng.permutation(len(data["xy"]))[:14751], [4751])
        values = field(seen, fitted)
        values += 0.1 * (values - values.mean(0)).std() * rng.normal(size=values.shape)
        model = mg.fit(values, data["t"][seen], coords=data["xy"][fitted])
        table, t = model.modes(), data["t"][ahead]
        rows.append(
            {
                "strouhal": table.frequency[table.energy.idxmax()],
                "rows near it": ((table.frequency - 0.179).abs() < 0.05).sum(),
                "fitted nodes": relative(model.forecast(t), field(ahead, fitted)),
                "others": relative(
                    model.forecast(t, coords=data["xy"][others]), field(ahead, others)
                ),
            }
        )
    return pd.DataFrame(rows)


def wind_buildings():
    """Each channel's error: in a fit of all 20 frames, and over the last 5 from the first 15."""
    data = load("wind_buildings")
    values, t = data["fields"], data["index"]
    whole = mg.fit(values, t, coords=data["xyz"]).forecast(t).numpy()
    ahead = mg.fit(values[:15], t[:15], coords=data["xyz"]).forecast(t[15:]).numpy()
    misses = {"fit": whole - values, "forecast": ahead - values[15:]}
    misses["last frame repeated"] = values[14] - values[15:]
    size = np.sqrt(values.var(0).mean(0))
    errors = {name: np.sqrt((miss**2).mean((0, 1))) / size for name, miss in misses.items()}
    return pd.DataFrame(errors, index=data["names"]).T


def coverage():
    """How often 1.96 standard errors cover the truth, in 200 draws of two modes with 20% noise."""
    frequency, decay, rows = np.array([1.3, 3.1]), np.array([0.3, 0.5]), {}
    truth = {
        "frequency": frequency,
        "damping_ratio": decay / np.hypot(decay, 2 * np.pi * frequency),
    }
    cases = (1, 200, 1, 0), (2, 40, 1, 0), (200, 150, 1, 0), (4, 60, 8, 0), (6, 200, 1, 0.3)
    for sensors, frames, count, missing in cases:
        t, hits = np.linspace(0, 4, frames), []
        for seed in range(200):
            rng = np.random.default_rng(seed)
            shapes = rng.uniform(1, 2, (2, sensors)) * rng.choice([-1, 1], (2, sensors))
            phases = 2j * np.pi * rng.random((count, 1, 2))
            values = np.exp(np.outer(t, 2j * np.pi * frequency - decay) + phases).real @ shapes
            values += 0.2 * values.std() * rng.normal(size=values.shape)
            values[rng.random(values.shape) < missing] = np.nan
            table = mg.fit(list(values), t).modes()
            table = table.loc[[(table.frequency - f).abs().idxmin() for f in frequency]]
            hits.append(
                [(table[k] - v).abs() < 1.96 * table[f"{k}_error"] for k, v in truth.items()]
            )
        label = f"{count} x {frames} frames x {sensors} sensors, {missing:.0%} missing"
        rows[label] = np.mean(hits, 0).ravel()
    return pd.DataFrame(rows, index=["f1", "f2", "damping 1", "damping 2"]).T


def noise():
    """The share of 100 records of pure noise that get a trusted mode."""
    rows = {}
    for name, memory in ("white", 0), ("AR(1), 0.9", 0.9), ("random walk", 1):
        rows[name] = {}
        for shape in (30, 1), (500, 1), (300, 8), (40, 300):
            draws = np.random.default_rng(0).normal(size=(100, *shape))
            tables = [fitted(one) for one in signal.lfilter([1], [1, -memory], draws, axis=1)]
            trusted = [model is not None and model.modes().trusted.any() for model in tables]
            rows[name]["{} x {}".format(*shape)] = np.mean(trusted)
    return pd.DataFrame(rows).T


def short_records():
    """Our forecast error over that of the best of the mean, the last value and the last season."""
    signals = {
        "damped": lambda r, t: (
            np.exp(-0.02 * t) * np.cos(r.uniform(0.3, 1.2) * t + r.uniform(0, 7))
        ),
        "two tones": lambda r, t: np.cos(np.outer(t, r.uniform([0.3, 0.9], [0.7, 1.8]))) @ [1, 0.6],
        "relaxation": lambda r, t: 3 * np.exp(-t / r.uniform(8, 30)),
        "slow wave": lambda r, t: np.cos(r.uniform(0.05, 0.15) * t + r.uniform(0, 7)),
        "season and walk": lambda r, t: np.sin(np.pi * t / 6) + r.normal(0, 0.15, len(t)).cumsum(),
        "random walk": lambda r, t: r.normal(0, 0.4, len(t)).cumsum(),
        "ramp": lambda r, t: 0.05 * t,
    }
    rows = {}
    for name, make in signals.items():
        rows[name] = {}
        for frames in 20, 40, 100:
            t, errors = np.arange(frames * 3 // 2), []
            for seed in range(1000, 1100):
                rng = np.random.default_rng(seed)
                truth = make(rng, t)
                values = truth[:frames] + rng.normal(0, 0.3, frames)
                if model := fitted(values):
                    naive = values.mean(), values[-1], np.resize(values[-12:], frames // 2)
                    forecasts = model.forecast(t[frames:]).numpy(), *naive
                    errors.append([np.mean((one - truth[frames:]) ** 2) for one in forecasts])
            ours, *others = np.sqrt(np.mean(errors, 0))
            rows[name][frames] = f"{ours / min(others):.2f} ({100 - len(errors)} refused)"
    return pd.DataFrame(rows).T


def fitted(values):
    """The model, or ``None`` if the record is refused as growing."""
    try:
        return mg.fit(values, np.arange(len(values)))
    except mg.InputError as error:
        if "grows" not in str(error):
            raise
        return None


PARTS = beam_camera, beam_frf, cylinder_wake, wind_buildings, coverage, noise, short_records

if __name__ == "__main__":
    warnings.simplefilter("ignore", mg.ModegraftWarning)
    for part in PARTS:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            print(f"\n{part.__name__}: {part.__doc__}")
            print(part().to_string(float_format="{:.5g}".format), flush=True)
