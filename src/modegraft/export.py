"""A model in other libraries' terms: scipy's state space, and a program of ``torch.export``."""

import copy

import numpy as np
import torch
from scipy.signal import StateSpace
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from modegraft.errors import InputError, check_count, check_size
from modegraft.modal.amplitudes import to_real
from modegraft.model import FREE_DECAY, ModalModel
from modegraft.motion.base import Start
from modegraft.taps import evaluating

MAX_LOOP_FRAMES = 256


@torch.no_grad()
def state_space(model: ModalModel, start: Start | None) -> tuple[StateSpace, np.ndarray]:
    """See ``ModalModel.state_space``."""
    basis, bottleneck = model.basis, model.bottleneck
    if model.loop is not None:
        raise InputError(
            f"This model has the form {model.form!r}, which is not linear. Fit it with form='free'."
        )
    poles, kept = bottleneck.poles() / model.step, bottleneck.poles.oscillates
    kept = torch.cat([torch.ones_like(kept), kept])
    real, imaginary = poles.real.diag(), poles.imag.diag()
    dynamics = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    # A standardized input is its own value times the first rows, plus 1 times the last.
    units = torch.cat(
        [
            (1 / bottleneck.input_scale).diag(),
            -(bottleneck.input_mean / bottleneck.input_scale)[None],
        ]
    )
    direct = basis.shapes(bottleneck.feedthrough @ units.T)
    direct[-1] += basis.mean + basis.shapes(bottleneck.offset[:, None])[0]
    matrices = (
        dynamics[kept][:, kept],
        (units @ bottleneck.gain_parts / model.step).T[kept],
        basis.shapes(to_real(bottleneck.mixing.conj())).T[:, kept],
        direct.T,
    )
    state = poles.real.new_zeros(len(kept))
    if start is not None:
        with evaluating(model):
            state = to_real(FREE_DECAY.opening(model.parts, start)[0][0])
    return StateSpace(*(x.cpu().numpy() for x in matrices)), state[kept].cpu().numpy()


class _Program(nn.Module):
    """A forecast at whole steps from complete frames, in which nothing depends on a value."""

    def __init__(self, model: ModalModel, frames: int) -> None:
        super().__init__()
        self.model, self.frames = (
            copy.deepcopy(model, {id(model.host): None, id(model.adapter): None}),
            frames,
        )
        self.model.requires_grad_(False)
        self.model.record = None
        # torch.export.save can fail on a view, such as an empty slice.
        for tensor in *self.model.parameters(), *self.model.buffers():
            tensor.data = tensor.clone(memory_format=torch.contiguous_format)
        # The tracer cannot branch on a tensor.
        for module in self.model.modules():
            for name in {"lifetime", "fade", "truncated"} & dict(module.named_buffers()).keys():
                value = getattr(module, name).item()
                delattr(module, name)
                setattr(module, name, value)

    def forward(self, start: Tensor, inputs: Tensor | None = None) -> Tensor:
        model, known = self.model, start.shape[1]
        # A traced cast insists on the dtype that it saw. A product takes any.
        unit = torch.ones(1, dtype=torch.float64, device=start.device)
        start, inputs = start * unit, None if inputs is None else inputs * unit
        ticks = torch.arange(self.frames, dtype=torch.float64, device=start.device)[None]
        first, parts, loop = Start(start, ticks, inputs, plain=True), model.parts, model.loop
        if loop is None:
            return model.basis.frames(model.rollout(first))
        held = start.new_zeros(start.shape[0], self.frames, 0).double()
        held = held if inputs is None else model.bottleneck.standard_inputs(inputs)
        (shown, state), step = loop.begin(parts, first), loop.limited(*loop.steps(parts))
        states = [state]
        for index in range(known - 1, self.frames - 1):
            states.append(step(states[-1], held[:, index], index)[0])
        later = loop.features(parts, torch.stack(states, dim=1), held[:, known - 1 :])
        return model.basis.restore(loop.standard(model.basis, torch.cat([shown, later], dim=1)))


def exported(model: ModalModel, frames: int, known: int) -> ExportedProgram:
    """See ``ModalModel.export``."""
    if model.link is not None:
        raise InputError("This model runs a host. Export one of the form 'free' or 'coupling'.")
    frames = check_count("frames", frames, 2, MAX_LOOP_FRAMES if model.loop else 10**6)
    known, mean = check_count("known", known, 1, frames), model.basis.mean
    check_size("A forecast", frames * len(mean), "Ask for fewer frames.")
    given = [
        mean.nan_to_num().reshape(model.basis.frame).expand(2, known, *model.basis.frame).clone()
    ]
    if channels := len(model.bottleneck.input_mean):
        given.append(mean.new_zeros(2, frames, channels))
    shapes = [{0: Dim.DYNAMIC}] * len(given)
    return torch.export.export(
        _Program(model, frames), tuple(given), dynamic_shapes=shapes, strict=False
    )
