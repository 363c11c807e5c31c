"""The regularizer's defaults beside no regularizer, tuned VICReg and tuned VAMP-2.

    python integration/benchmarks/regularizer.py [--tasks NAME ...] [--methods NAME ...]

Each run is cached in .benchmarks/regularizer.jsonl, so the benchmark resumes where it stopped.
Delete that file after changing a task or a method.
"""

import argparse
import json
import math
import os
import time
from pathlib import Path
from statistics import median

import torch
from regularizer_rivals import RIVALS, Rival
from regularizer_tasks import NEED_DATA, TASKS, Latent

import modegraft as mg
from modegraft.experiments.comparison import by_steps, train
from modegraft.registry import registry

CACHE = Path(__file__).parents[2] / ".benchmarks" / "regularizer.jsonl"
TUNING_SEEDS = 100, 101
SEEDS = range(200, 205)
RATES = 3e-3, 1e-2, 3e-2, 1e-1
WEIGHTS = 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0
OPTIONS = {"default": {}, "covariance only": {"data_modes": False}}
METHODS = ["none", "none, equal time", *RIVALS, *OPTIONS]


def attach(model, method, steps, setting):
    if method in OPTIONS:
        return mg.attach(model, site=model.site, total_steps=steps, **OPTIONS[method])
    if method in RIVALS:
        site = "encoder" if isinstance(model, Latent) else None
        adapter = registry().adapter(mg.AdapterOptions(model, site))
        return mg.Graft(method, adapter, Rival(RIVALS[method], steps, *setting))
    return None


def measure(task, method, seed, rate, steps, setting):
    """Train one model. Its error is capped at 1, which a forecast of zero achieves."""
    torch.manual_seed(seed)
    model = TASKS[task][0](torch.Generator().manual_seed(seed))
    graft, began = attach(model, method, steps, setting), time.process_time()

    def loss(_):
        return model.loss() + graft.penalty() if graft else model.loss()

    try:
        train(task, model, loss, by_steps(steps), rate)
        with torch.no_grad():
            seconds, error = time.process_time() - began, model.error()
    except torch.linalg.LinAlgError:
        seconds, error = time.process_time() - began, math.nan
    return {"error": error if error < 1 else 1.0, "seconds": seconds}


def run(task, method, seed, rate, steps=None, setting=None):
    key = json.dumps([task, method, seed, rate, steps or TASKS[task][1], setting])
    for line in map(json.loads, CACHE.read_text().splitlines()):
        if line["key"] == key:
            return line
    line = {"key": key} | measure(*json.loads(key))
    with CACHE.open("a") as file:
        print(json.dumps(line), file=file)
    return line


def best_rate(task):
    """The learning rate that suits the model with no regularizer. Every method then uses it."""
    if task.startswith("bare"):
        return 1e-2  # With no decoder, the latent collapses at any rate.
    return min(RATES, key=lambda r: sum(run(task, "none", s, r)["error"] for s in TUNING_SEEDS))


def best_setting(task, rival, rate):
    """The rival's best weight and schedule: ten on one seed, then the best three on a second."""

    def error(setting, seeds):
        return sum(run(task, rival, seed, rate, setting=setting)["error"] for seed in seeds)

    weights = WEIGHTS[1:] if task.startswith("bare") else WEIGHTS[:-1]
    settings = [(weight, decays) for weight in weights for decays in (False, True)]
    settings.sort(key=lambda setting: error(setting, TUNING_SEEDS[:1]))
    return min(settings[:3], key=lambda setting: error(setting, TUNING_SEEDS))


def cell(task, method):
    """The median error and its range over the seeds."""
    rate, steps, setting = best_rate(task), TASKS[task][1], None
    if method in RIVALS:
        setting = best_setting(task, method, rate)
    if method == "none, equal time":
        plain, grafted = (
            median(run(task, name, seed, rate)["seconds"] for seed in SEEDS)
            for name in ("none", "default")
        )
        method, steps = "none", round(steps * math.ceil(10 * max(grafted / plain, 1)) / 10)
    errors = [run(task, method, seed, rate, steps, setting)["error"] for seed in SEEDS]
    return f"{median(errors):#.3g} [{min(errors):#.2g}, {max(errors):#.2g}]"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    CACHE.parent.mkdir(exist_ok=True)
    CACHE.touch()
    print("| task | rate |", " | ".join(options.methods), "|")
    print("|---" * (len(options.methods) + 2) + "|")
    for task in options.tasks:
        if task in NEED_DATA and "MODEGRAFT_DATA" not in os.environ:
            print(f"| {task} | skipped: MODEGRAFT_DATA is not set |")
            continue
        cells = [cell(task, method) for method in options.methods]
        print(f"| {task} | {best_rate(task)} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
