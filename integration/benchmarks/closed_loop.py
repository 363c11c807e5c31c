"""A fitted model beside its host's three baselines and BOPDMD, on seven systems.

    python integration/benchmarks/closed_loop.py [--systems NAME ...] [--figure FILE]

Each run is cached in .benchmarks/closed_loop.jsonl, so the benchmark resumes where it stopped.
Delete its lines for a system or a method after changing that.
"""

import argparse
import json
import os
import time
from functools import cache
from pathlib import Path

import closed_loop_forced as forced
import closed_loop_report as report
import torch
from closed_loop_baselines import HOSTS, RATES, bopdmd, trained_host
from closed_loop_systems import PUBLIC, SYSTEMS

import modegraft as mg
from modegraft.experiments.comparison import error_by_step

CACHE = Path(__file__).parents[2] / ".benchmarks" / "closed_loop.jsonl"
TUNING_SEED = 100
SEEDS = range(200, 205)
# Each baseline trains for the CPU time that fit took on the same data, or for this if it is more.
LEAST_SECONDS = 20
LARGE_STEPS = 10_000
METHODS = "modegraft", *HOSTS, "BOPDMD"


@cache
def load(name, seed):
    return SYSTEMS[name](torch.Generator().manual_seed(seed))


def spectrum(frames):
    return torch.fft.rfft(frames).abs().square().flatten(0, -2).mean(0)


def from_large_start(roll, system):
    """A start five times the largest training frame: its norm, and the greatest and last after."""
    largest = system.train.flatten(2).norm(dim=2).max()
    start = system.test[-1:, 0] * 5 * largest / system.test[-1, 0].norm()
    frame, peak = start, 0.0
    for _ in range(LARGE_STEPS // 500):
        frames = roll(frame, 500)
        norms = frames.flatten(2).norm(dim=2).nan_to_num(torch.inf) / start.norm()
        frame, peak = frames[:, -1], max(peak, float(norms.max()))
        if peak > 1e6:
            break
    return start, {"peak": peak, "last": float(norms[0, -1])}


def measure(name, method, seed, rate):
    if method == "forced":
        return forced.measure(name, seed)
    system, result = load(name, seed), {}
    if method in HOSTS:
        seconds = max(run(name, "modegraft", seed)["seconds"], LEAST_SECONDS)
    torch.manual_seed(seed)
    began = time.process_time()
    if method == "modegraft":
        t = system.step * torch.arange(LARGE_STEPS).double()
        model = mg.fit(
            list(system.train),
            t[: system.train.shape[1]],
            system.host(),
            seed=seed,
            trainer={"enable_progress_bar": False},
        )
        result["form"] = model.form

        def roll(start, count):
            return model.forecast(t[: count + 1], start=list(start[:, None]))

    elif method == "BOPDMD":
        roll = bopdmd(system)
    else:
        roll = trained_host(system, method, seconds, rate)
    result["seconds"] = time.process_time() - began
    errors = error_by_step(roll(system.test[:, 0], system.test.shape[1] - 1), system.test)
    result["errors"] = errors.nan_to_num(1e9).clamp(max=1e9)[1:].tolist()
    if name == "kuramoto" and seed in SEEDS:
        late, truth = roll(system.test[:4, 0], 2000)[:, 1000:], spectrum(system.test)
        result["spectrum"] = float((spectrum(late) - truth).abs().sum() / truth.sum())
    if seed == SEEDS[0] or (seed in SEEDS and method == "modegraft"):
        start, result["large"] = from_large_start(roll, system)
        if method == "modegraft":
            size = (start.flatten().square() * model.basis.grid.weights).sum().sqrt()
            result["large"]["bound"] = float(model.bound(start) / size)
    return result


def run(name, method, seed, rate=None):
    key = [name, method, seed, rate]
    CACHE.parent.mkdir(exist_ok=True)
    with CACHE.open("a+") as file:
        file.seek(0)
        for line in map(json.loads, file):
            if line["key"] == key:
                return line
        line = {"key": key} | measure(*key)
        file.write(json.dumps(line) + "\n")
    return line


def best_rate(name, method):
    """Walk from 0.01 along the rates while the mean log error on the tuning seed falls."""

    def score(index):
        errors = run(name, method, TUNING_SEED, RATES[index])["errors"]
        return float(torch.tensor(errors).log().mean())

    index = RATES.index(1e-2)
    for direction in -1, 1:
        while 0 <= index + direction < len(RATES) and score(index + direction) < score(index):
            index += direction
        if RATES[index] != 1e-2:
            break
    return RATES[index]


def runs(name, method):
    rate = best_rate(name, method) if method in HOSTS else None
    return [run(name, method, seed, rate) for seed in SEEDS]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = [*SYSTEMS, "forced"]
    known = [
        name
        for name in choices
        if "MODEGRAFT_DATA" in os.environ or SYSTEMS.get(name) not in PUBLIC
    ]
    parser.add_argument("--systems", nargs="+", choices=choices, default=known)
    parser.add_argument("--figure", help="where to draw the errors against the horizon")
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = [name for name in options.systems if name in SYSTEMS]
    results = {name: {method: runs(name, method) for method in METHODS} for name in names}
    horizons = {name: load(name, SEEDS[0]).train.shape[1] - 1 for name in names}
    if names:
        report.accuracy(results, horizons)
        report.large_starts(results)
    if "kuramoto" in names:
        report.chaos(results["kuramoto"], load("kuramoto", SEEDS[0]).step)
    if options.figure:
        report.figure(results, horizons, options.figure)
    if "forced" in options.systems:
        keys, rows = ("error", "linear", "seconds"), []
        for name in forced.SYSTEMS:
            found = runs(name, "forced")
            rows.append([name, *(report.spread([run[key] for run in found]) for key in keys)])
        report.table("Under a new input", ["System", "modegraft", "Best linear", "Seconds"], rows)


if __name__ == "__main__":
    main()
