"""``modegraft fit FILE`` beside a script that fits BOPDMD to the file and plots its summary."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from speed_fit import SIZES, standing_waves

SCRIPT = """
import sys, warnings, matplotlib, numpy as np
matplotlib.use("agg")
from pydmd import BOPDMD
from pydmd.plotter import plot_summary
from sklearn.utils.extmath import randomized_svd
warnings.simplefilter("ignore")
values, order = np.load("values.npy"), int(sys.argv[1])
left, size, basis = randomized_svd(values, order, n_iter=1, random_state=0)
windows = np.lib.stride_tricks.sliding_window_view((left * size).astype(float), 8, axis=0)
dmd = BOPDMD(svd_rank=order, eig_constraints={"stable", "conjugate_pairs"})
dmd.fit(windows.transpose(2, 1, 0).reshape(-1, len(windows)), np.arange(len(windows)))
plot_summary(dmd, filename="summary.png")
"""


def cpu_seconds(command, folder):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return used() - before


def rows():
    program = Path(sys.executable).with_name("modegraft")
    for points, frames, modes in SIZES[0], SIZES[2]:
        with tempfile.TemporaryDirectory() as folder:
            np.save(Path(folder, "values.npy"), standing_waves(points, frames, modes, False)[1])
            ours = cpu_seconds(
                [program, "fit", "values.npy", "--dt", "1", "--time-axis", "0"], folder
            )
            theirs = cpu_seconds([sys.executable, "-c", SCRIPT, str(2 * modes)], folder)
        row = {
            "work": "modegraft fit FILE",
            "size": f"{points:,} x {frames:,}",
            "peer": "a BOPDMD script",
        }
        yield row | {"ours": ours, "theirs": theirs, "target": "2x faster"}
