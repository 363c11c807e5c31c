"""Forecasts, forced responses and training steps on a GPU, beside their peers on the same one."""

from functools import partial

from speed_forecast import forced_rows, rollout_rows
from speed_regularizer import LARGE, SMALL, Operator, step_rows

GPU = "cuda"
HOSTS = (
    SMALL | LARGE | {"FNO, 64 wide, 32 x 128 x 128 points": partial(Operator, 64, 32, (128, 128))}
)


def rows():
    yield from rollout_rows(GPU)
    yield from forced_rows(GPU)
    for size, make in HOSTS.items():
        yield from step_rows(size, lambda make=make: make().to(GPU))
