"""A closed loop of a few amplitudes, which a polynomial couples."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from modegraft.coupling.hidden import CONTEXT
from modegraft.coupling.polynomial import PolynomialMap, terms
from modegraft.coupling.shooting import encode
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.precision import Precise
from modegraft.motion.base import Parts, Start, largest_inputs, leaning, norms
from modegraft.motion.loop import ON_GRID, ClosedLoop, Step, held_inputs, interpolated

# Up to this size, a matrix picks the factors sooner than indexing does.
FEW = 12


class Polynomial(Precise):
    """The step terms(state, inputs) weights. See ``PolynomialMap``."""

    factors: Tensor
    weights: Tensor

    def __init__(self, factors: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.register_buffer("factors", factors)
        self.register_buffer("weights", weights)

    def step(self, channels: int) -> Step:
        """As a plain function with as few calls as can be, for long rollouts."""
        factors, weights = self.factors, self.weights
        if weights.shape[1] > FEW:
            return lambda state, held, _: terms(factors, state, held) @ weights
        numbers = torch.arange(1 + weights.shape[1] + channels, device=factors.device)
        picks = (numbers[:, None] == factors.T.flatten()).to(weights)
        constant, by_state, by_input = picks.tensor_split([1, 1 + weights.shape[1]])
        shape = -1, *factors.T.shape

        def stepped(state: Tensor, held: Tensor, _: int) -> Tensor:
            picked = constant.addmm(state, by_state)
            picked = picked.addmm(held, by_input) if channels else picked
            return picked.view(shape).prod(1).mm(weights)

        return stepped


class AmplitudeLoop(ClosedLoop):
    """The state is the coefficients of one frame."""

    def __init__(self, bottleneck: ModalBottleneck, radius: float, coupling: Polynomial) -> None:
        super().__init__(bottleneck, radius)
        self.coupling = coupling

    def begin(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor]:
        coefficients = start.completed(parts)
        return coefficients[:, :-1], coefficients[:, -1]

    def steps(self, parts: Parts) -> tuple[Step, Step]:
        return self.linear(parts.bottleneck), self.coupling.step(len(parts.bottleneck.input_mean))

    def bound(self, parts: Parts, start: Start) -> Tensor:
        """A frame is an affine function of the state, which stays in its ball, and the inputs."""
        basis, (shown, state) = parts.basis, self.begin(parts, start)
        static, by_state, by_input = (
            basis.scale * basis.flat(rows)
            for rows in self._readout(parts).tensor_split([1, 1 + state.shape[1]])
        )
        roots = basis.grid.entry_weights(basis.frame).to(state).sqrt()
        later = (
            norms(basis, basis.mean + static)
            + self.reach(state) * torch.linalg.matrix_norm(by_state * roots, 2)
            + largest_inputs(parts, start) @ norms(basis, by_input)
        )
        earlier = norms(basis, basis.mean + basis.scale * basis.flat(shown))
        return torch.cat([earlier, later[:, None]], dim=1).amax(1)

    def _readout(self, parts: Parts) -> Tensor:
        size, channels = parts.bottleneck.feedthrough.shape
        return pad(torch.eye(size).to(self.radius), (0, 0, 1, channels))


class HiddenLoop(AmplitudeLoop):
    """The state is found from several frames, whose coefficients are [1, state, inputs] readout.

    ``precision`` is the prior's on the state, in units of the noise.
    """

    readout: Tensor
    precision: Tensor
    context = CONTEXT

    def __init__(
        self,
        bottleneck: ModalBottleneck,
        radius: float,
        coupling: Polynomial,
        readout: Tensor,
        precision: Tensor,
    ) -> None:
        super().__init__(bottleneck, radius, coupling)
        self.register_buffer("readout", readout)
        self.register_buffer("precision", precision)

    def begin(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor]:
        basis, (ticks, inputs) = start.basis or parts.basis, start.opening
        observed, overlap = start.observed(parts.basis)
        target, readout, ticks = observed, self.readout, ticks - ticks[:, -1:]
        if overlap is not None:
            roots = basis.weights.sqrt().double()
            target, readout = basis.standardize(start.frames) * roots, basis.flat(readout) * roots
            observed = leaning(parts.basis, observed, overlap, torch.zeros_like(observed))
        span = ticks.shape[1] - 1 if start.plain else int(ON_GRID - ticks[:, 0].max())
        whole = torch.arange(-min(span, CONTEXT - 1), 2).to(ticks)
        held = observed.new_zeros(observed.shape[0], len(whole) - 1, 0)
        if inputs is not None:
            held = held_inputs(parts.bottleneck.standard_inputs(inputs), ticks, whole)
        step = PolynomialMap(self.coupling.factors, self.coupling.weights, readout)
        first = encode(step, interpolated(target, ticks, whole[:-1]), held, self.precision)
        return observed[:, :-1], step.states(first, held)[:, -1].nan_to_num()

    def features(self, parts: Parts, states: Tensor, inputs: Tensor) -> Tensor:
        return PolynomialMap(self.coupling.factors, self.coupling.weights, self.readout).observe(
            states, inputs
        )

    def shown(self, mixing: Tensor) -> Tensor:
        return self.readout[1 : 1 + len(mixing)].T.to(mixing.dtype) @ mixing

    def _readout(self, parts: Parts) -> Tensor:
        return self.readout
