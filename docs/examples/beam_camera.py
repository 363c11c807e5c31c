"""Identify a hammer-struck beam's modes from high-speed video alone.

    python beam_camera.py beam_camera.npz

The data is from K. Zaletelj, D. Gorjup and J. Slavič, University of Ljubljana
(github.com/ladisk/ImageBasedModalAnalysisTutorial, MIT licence). The file holds `displacement`,
(frames, points, directions) in metres, and `dt` in seconds.
"""

import argparse

import numpy as np

import modegraft as mg

# Frequency in Hz and damping in percent, as published with the data.
ACCELEROMETER = [(695.0, 0.47), (1897.6, 0.31), (2777.3, 0.24)]
CAMERA = [(695.1, 0.02), (1897.9, -0.02), None]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("file")
data = np.load(parser.parse_args().file)

# The free decay after the blow, in the bending direction. Point 8 is a copy of point 7.
values = np.delete(data["displacement"][75:1575, :, 0], 8, axis=1)
table = mg.fit(values, np.arange(len(values)) * data["dt"]).modes()

print(f"{'modegraft, camera':>22}{'published, accelerometer':>28}{'published, camera':>22}")
for reference, camera in zip(ACCELEROMETER, CAMERA, strict=True):
    mode = table.loc[(table.frequency - reference[0]).abs().idxmin()]
    found = mode.frequency, 100 * mode.damping_ratio
    cells = ["{:.1f} Hz {:5.2f}%".format(*x) if x else "-" for x in (found, reference, camera)]
    print("{:>22}{:>28}{:>22}".format(*cells))
