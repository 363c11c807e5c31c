"""How time and working memory grow with the data. Each case runs in a process of its own."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from speed_fit import standing_waves

import modegraft as mg

# Points, frames and trajectories.
USUAL = 4000, 1000, 2


def own_megabytes():
    """Resident memory that is not a mapped file. Linux reports it."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def measured(work):
    """The result, the CPU seconds, and the most memory taken beyond what was in use before."""
    # Freed memory that the allocator kept would be reused unseen.
    ctypes.CDLL(None).malloc_trim(0)
    before, peak, done = own_megabytes(), [0.0], threading.Event()

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], own_megabytes() - before)

    threading.Thread(target=watch, daemon=True).start()
    began = time.thread_time()
    result, seconds = work(), time.thread_time() - began
    done.set()
    return result, {"seconds": seconds, "MB": peak[0]}


def waves(points, frames, count):
    runs = [standing_waves(points, frames, 6, static=True, seed=seed)[1] for seed in range(count)]
    return measured(lambda: mg.fit(runs, np.arange(frames)))[1]


def wake(lazy):
    """All 3,000 frames on all nodes, from a mapped .npy file or an open HDF5 file."""
    import h5py

    data = dict(np.load(Path(os.environ["MODEGRAFT_DATA"], "cylinder_wake", "cylinder_wake.npz")))
    shape, modes = (len(data["a"]), *data["base"].shape), data["modes"].astype("f")

    def frames(run):
        return data["base"] + np.tensordot(data["a"][run].astype("f"), modes, 1)

    with tempfile.TemporaryDirectory() as folder, h5py.File(Path(folder, "wake.h5"), "w") as file:
        path = Path(folder, "wake.npy")
        values = (
            file.create_dataset("u", shape, "f")
            if lazy
            else np.lib.format.open_memmap(path, "w+", "f", shape)
        )
        for first in range(0, len(values), 50):
            values[first : first + 50] = frames(slice(first, first + 50))
        values = values if lazy else np.load(path, mmap_mode="r")
        model, result = measured(
            lambda: mg.fit(values, data["t"], coords=data["xy"], weights=data["weights"])
        )
    later = slice(600, 1101, 50)
    t, truth = data["t"][later], frames(later)
    miss = model.forecast(t, truth[:1]).numpy() - truth
    return result | {
        "form": model.form,
        "error": float(np.linalg.norm(miss) / np.linalg.norm(truth - data["base"])),
    }


def rows():
    cases = {"usual": ("waves", *USUAL)}
    for axis, name in enumerate(("points", "frames", "trajectories")):
        cases[f"10x the {name}"] = (
            "waves",
            *(n * 10 if i == axis else n for i, n in enumerate(USUAL)),
        )
    if "MODEGRAFT_DATA" in os.environ:
        cases |= {"wake, mapped .npy": ("wake", False), "wake, HDF5": ("wake", True)}
    for name, case in cases.items():
        yield {"case": name} | json.loads(
            subprocess.check_output([sys.executable, __file__, json.dumps(case)])
        )


if __name__ == "__main__":
    kind, *arguments = json.loads(sys.argv[1])
    # The first fit loads scipy, which is not working memory.
    mg.fit(standing_waves(16, 200, 2, static=True)[1], np.arange(200))
    print(json.dumps({"waves": waves, "wake": wake}[kind](*arguments)))
