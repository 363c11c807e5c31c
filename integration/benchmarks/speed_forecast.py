"""The time of forecasts beside the host's own rollout, and of a long forced response."""

import subprocess
import sys
from statistics import median

import torch
from closed_loop_systems import burgers, navier_stokes, node
from timing import side_by_side
from torch import nn

import modegraft as mg
from modegraft.experiments.systems import pendulum

STEPS = 200
TARGETS = {"free": "100x faster", "coupling": "25x faster", "host": "at most 1.1x the time"}


def cases():
    """A name, trajectories, a host, and its rollout. The FNOs have neuraloperator's usual size."""
    from neuralop.models import FNO

    def stepped(host, frame):
        return torch.stack([frame := host(frame) for _ in range(STEPS)], dim=1)

    def solved(host, frame):
        return host(frame, torch.arange(STEPS + 1.0, device=frame.device))

    generator = torch.Generator().manual_seed(0)
    for name, system, modes in (
        ("FNO, 64", burgers, (32,)),
        ("FNO, 32 x 32", navier_stokes, (16, 16)),
    ):
        host = FNO(n_modes=modes, in_channels=1, out_channels=1, hidden_channels=32)
        yield name, system(generator).train, host, stepped
    yield "rk4, 2 states", pendulum(32, 40, generator), node(2), solved


@torch.no_grad()
def forecast_rows(name, values, host, own, models):
    t = torch.arange(STEPS + 1.0)
    for batch in (1, 16) if values.ndim < 5 else (2,):
        first = values[:batch, 0]
        for form, model in models.items():
            calls = {"forecast": lambda: model.forecast(t, list(first[:, None]))}  # noqa: B023
            if values.ndim == 3 or form == "host":
                calls["called as the host"] = lambda: own(model, first)  # noqa: B023
            for how, call in calls.items():
                seconds = side_by_side(call, lambda: own(host, first), 0.3)[0]  # noqa: B023
                size = f"{name}, batch {batch}"
                yield {
                    "work": f"{form}, {how}",
                    "size": size,
                    "peer": "host",
                    "target": TARGETS[form],
                } | seconds


def forced_rows(device="cpu"):
    for batch, modes in (1, 8), (16, 16):
        bottleneck, t = mg.ModalBottleneck(4, modes, inputs=2), torch.arange(10_000.0)
        start, inputs = (
            torch.randn(batch, 1, 4).to(device),
            torch.randn(batch, len(t), 2).to(device),
        )
        gru, head = nn.GRU(2, 2 * modes, batch_first=True), nn.Linear(2 * modes, 4)
        factor = torch.polar(torch.full((modes,), 0.99), torch.rand(modes))
        factor = factor.to(device).requires_grad_()
        nn.ModuleList([bottleneck, gru, head]).to(device)
        gains = torch.randn(2, modes, dtype=torch.cfloat, device=device, requires_grad=True)

        def ours(bottleneck=bottleneck, start=start, inputs=inputs, t=t):
            bottleneck(start, t, inputs).square().mean().backward()

        def loop(inputs=inputs, factor=factor, gains=gains, head=head):
            state = 0 * factor
            states = [
                state := factor * state + push for push in (inputs.cfloat() @ gains).unbind(1)
            ]
            head(torch.view_as_real(torch.stack(states, 1)).flatten(2)).square().mean().backward()

        def recurrent(gru=gru, head=head, inputs=inputs):
            head(gru(inputs)[0]).square().mean().backward()

        for peer, theirs in ("loop", loop), ("nn.GRU", recurrent):
            size = f"batch {batch}, {2 * modes} states"
            yield {
                "work": "forced response",
                "size": size,
                "peer": peer,
                "target": "5x faster",
            } | side_by_side(ours, theirs, 0)[0]


def import_rows():
    program = (
        "import time; a = time.process_time(); import torch; b = time.process_time();"
        "import modegraft; print(b - a, time.process_time() - a)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program]).split() for _ in range(3)]
    theirs, ours = (median(map(float, column)) for column in zip(*runs, strict=True))
    yield {
        "work": "import",
        "size": "",
        "peer": "torch",
        "target": "at most 0.2 s more",
        "ours": ours,
        "theirs": theirs,
    }


def rollout_rows(device="cpu"):
    trained = {"role": "forcing", "steps": 60, "trainer": {"enable_progress_bar": False}}
    for name, values, host, own in cases():
        given = list(values), range(values.shape[1]), host.to(device)
        models = {form: mg.fit(*given, form=form) for form in ("free", "coupling")}
        models["host"] = mg.fit(*given, **trained)
        yield from forecast_rows(name, values.to(device), host, own, models)


def rows():
    yield from rollout_rows()
    yield from forced_rows()
    yield from import_rows()
