"""The modal bottleneck as a plain module on feature sequences."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

import torch
from torch import Tensor, nn

from modegraft.data.arrays import as_tensor, as_times
from modegraft.errors import InputError, check_count, check_size
from modegraft.modal.amplitudes import normal_equations, to_complex, to_real
from modegraft.modal.direct import DirectFit, fit_features
from modegraft.modal.drift import Drift
from modegraft.modal.encoder import LearnedEncoder
from modegraft.modal.poles import Poles, even_gap, forced_response, growth
from modegraft.modal.precision import Precise
from modegraft.modal.response import forced_features
from modegraft.table import modal_table

if TYPE_CHECKING:
    from pandas import DataFrame

POLE_PACE = 0.1
MAX_MODES = 4096
LONG = 256


class ModalBottleneck(Precise):
    """Continues a sequence of features a = offset + Re(Cq) + Df, where dq/dt = poles q + Bᵀf.

    The inputs f are held over each step, the step is exact, and the poles are stable for any
    parameter values. All of it stays float64, also when the model around it is cast.

    This constructor starts from random shapes and evenly spread poles. Gradient descent seldom
    finds the right poles from there, so prefer ``from_data``.

    Args:
        features: The size of a frame.
        modes: The number of conjugate pairs.
        inputs: Channels of known forcing.
        step: The typical time between frames.
        encoder: Maps the first frames to q. By default they are fitted by least squares.
    """

    precision: Tensor
    reach: Tensor
    input_mean: Tensor
    input_scale: Tensor

    def __init__(
        self,
        features: int,
        modes: int,
        *,
        inputs: int = 0,
        step: float = 1.0,
        encoder: LearnedEncoder | None = None,
    ) -> None:
        super().__init__()
        features, modes = (
            check_count("features", features),
            check_count("modes", modes, 0, MAX_MODES),
        )
        check_size("The shapes", 2 * features * modes, "Ask for fewer features or modes.", 2**28)
        if not isinstance(encoder, LearnedEncoder | None):
            raise InputError(f"encoder is {encoder!r}. Pass a modegraft.LearnedEncoder.")
        if not isinstance(step, SupportsFloat) or not 0 < float(step) < math.inf:
            raise InputError(f"step is {step!r}. Pass the time between frames, above 0.")
        self.step, self.encoder, self.drift = float(step), encoder, Drift()
        drives = check_count("inputs", inputs, 0, MAX_MODES) + (encoder.forcing if encoder else 0)
        frequency = (torch.arange(modes).double() + 0.5) / max(modes, 1)
        self.poles = Poles(torch.complex(torch.full_like(frequency, -0.02), frequency))
        # Optimisers and checkpoints handle real tensors best, so complex ones are kept in parts.
        self.mixing_parts = _parameter(torch.randn(features, 2 * modes) / max(modes, 1) ** 0.5)
        self.gain_parts = _parameter(0.01 * torch.randn(drives, 2 * modes))
        self.offset = _parameter(torch.zeros(features))
        self.feedthrough = _parameter(torch.zeros(features, inputs))
        self.register_buffer("precision", 1e-2 * torch.eye(2 * modes).double())
        self.register_buffer("reach", torch.full((modes,), math.inf).double())
        self.register_buffer("input_mean", torch.zeros(inputs).double())
        self.register_buffer("input_scale", torch.ones(inputs).double())

    @classmethod
    def from_parameters(
        cls,
        poles: Any,
        mixing: Any,
        *,
        offset: Any = None,
        gains: Any = None,
        feedthrough: Any = None,
        step: float = 1.0,
    ) -> Self:
        """A known system.

        Args:
            poles: Complex ``(modes,)``, -σ + jω per unit of time, one of each conjugate pair.
            mixing: C, complex ``(features, modes)``.
            offset: ``(features,)``.
            gains: B, complex ``(inputs, modes)``.
            feedthrough: D, ``(features, inputs)``.
            step: The typical time between frames.
        """
        poles, mixing = _numbers("poles", poles), _numbers("mixing", mixing)
        if mixing.ndim != 2 or poles.shape != mixing.shape[1:]:
            raise InputError(
                f"poles has shape {tuple(poles.shape)} and mixing has {tuple(mixing.shape)}. "
                "Pass (modes,) and (features, modes)."
            )
        if not ((poles.real <= 0) & (poles.imag >= 0)).all():
            raise InputError(f"poles is {poles.tolist()}. Pass -σ + jω, with σ and ω at least 0.")
        gains = None if gains is None else torch.atleast_2d(_numbers("gains", gains))
        inputs = 0 if gains is None else len(gains)
        with torch.random.fork_rng(devices=[]):
            self = cls(len(mixing), len(poles), inputs=inputs, step=step)
        # Nearly parallel shapes magnify any change of their poles, so those poles move slowly.
        inverse = torch.linalg.pinv(to_real(mixing.conj()))
        sensitivity = to_complex(inverse.T).norm(dim=0) * mixing.norm(dim=0)
        self.poles = Poles(poles * step, POLE_PACE / sensitivity.clamp(min=1))
        if gains is not None:
            gains = step * to_real(gains)
        given = {"mixing_parts": to_real(mixing), "gain_parts": gains}
        for name, value in (given | {"offset": offset, "feedthrough": feedthrough}).items():
            parameter = self.get_parameter(name)
            value = parameter.data if value is None else _numbers(name, value).real
            if value.shape != parameter.shape:
                raise InputError(
                    f"{name.replace('_parts', 's')} does not fit {len(mixing)} features, "
                    f"{len(poles)} modes and {inputs} inputs. See from_parameters for its shape."
                )
            parameter.data = value.clone()
        self.precision *= 1e-11 * float(mixing.abs().square().sum()) / max(len(poles), 1)
        return self

    @classmethod
    def from_data(
        cls, values: Any, t: Any, *, modes: int | str = "auto", inputs: Any = None
    ) -> Self:
        """The direct fit to ``(time, features)``, or to a list of such. See ``modegraft.fit``."""
        return cls.from_fit(fit_features(values, t, modes, inputs))

    @classmethod
    def from_fit(cls, found: DirectFit) -> Self:
        """The modes of a direct fit."""
        modes, step = found.modes, found.data.step
        self = cls.from_parameters(
            modes.poles / step,
            modes.mixing,
            offset=modes.static[0],
            gains=modes.gains / step,
            feedthrough=modes.static[1:].T,
            step=step,
        )
        noise = modes.noise / (1 - found.series.memory**2)
        self.precision = noise * torch.linalg.inv(modes.moment(found.series))
        self.reach[:] = found.assessment.reach
        self.drift = found.drift
        self.input_mean, self.input_scale = found.data.input_units
        return self

    @property
    def mixing(self) -> Tensor:
        """C, complex ``(features, modes)``."""
        return to_complex(self.mixing_parts)

    def modes(self) -> DataFrame:
        """Frequency and damping by rising frequency, as ``ModalModel.modes`` begins."""
        table = modal_table(self.poles() / self.step, torch.ones_like(self.reach))
        return table[["frequency", "damping_ratio", "decay_rate"]]

    def forward(self, start: Tensor, t: Any = None, inputs: Tensor | None = None) -> Tensor:
        """Continue the first frames to ``(batch, time, features)``.

        Without ``t`` it is a layer: a sequence one step apart comes back as its modal fit, and
        ``(batch, features)`` gives the next step.

        Args:
            start: ``(batch, k, features)``, observed at ``t[:k]``. NaN means not observed.
            t: ``(time,)``.
            inputs: ``(batch, time, channels)``, if the bottleneck has any.
        """
        start = start if _is_real(start) else as_tensor("start", start)
        if t is None and start.ndim == 2:
            return self(start[:, None], [0, self.step], inputs)[:, 1]
        if t is None:
            t = self.step * torch.arange(start.shape[1] if start.ndim > 1 else 1).double()
        if not (inputs is None or _is_real(inputs)):
            inputs = as_tensor("inputs", inputs)
        times = as_times(t).to(start.device)
        features, channels = self.feedthrough.shape
        if start.ndim != 3 or start.shape[2] != features or not 0 < start.shape[1] <= len(times):
            raise InputError(
                f"start has shape {tuple(start.shape)}. Pass (batch, k, {features}), with k from "
                f"1 to {len(times)}, the length of t."
            )
        if start.isinf().any():
            raise InputError("start is infinite. Pass finite numbers, and NaN for what is missing.")
        expected = (len(start), len(times), channels) if channels else None
        if (given := None if inputs is None else tuple(inputs.shape)) != expected:
            raise InputError(f"inputs has shape {given}, but this bottleneck needs {expected}.")
        ticks, seen = ((times - times[0]) / self.step)[None], ~start.isnan()
        overlap = None if seen.all() else seen.double().diag_embed()
        return self.rollout(start.double().nan_to_num(), ticks, inputs, overlap).to(start.dtype)

    def rollout(
        self,
        start: Tensor,
        ticks: Tensor,
        inputs: Tensor | None = None,
        overlap: Tensor | None = None,
    ) -> Tensor:
        """The features at every tick. The arguments are those of ``amplitudes``."""
        if self.encoder is not None:
            return self.decode(self.amplitudes(start, ticks, inputs, overlap), inputs)
        opening, held = (
            ticks[:, : start.shape[1]],
            None if inputs is None else inputs[:, : start.shape[1]],
        )
        first = self.encode(start, opening, held, overlap)
        features, misfit = (
            self.course(first, ticks, inputs),
            self.misfit(start, first, opening, held, overlap),
        )
        return features if misfit is None else features + self.drift(misfit, opening, ticks)

    def course(self, first: Tensor, ticks: Tensor, inputs: Tensor | None = None) -> Tensor:
        """The features at every tick, from q at tick 0. With inputs, the ticks begin at 0."""
        if inputs is None or ticks.shape[1] < LONG or (gap := even_gap(ticks)) is None:
            return self.decode(self.advance(first, ticks, inputs), inputs)
        standard, gains = self.standard_inputs(inputs), to_complex(self.gain_parts)
        moving = forced_features(self.poles(), gains, self.mixing, first, standard, gap)
        return moving + self.decode(first[:1, None] * 0, inputs)

    def misfit(
        self,
        start: Tensor,
        first: Tensor,
        ticks: Tensor,
        inputs: Tensor | None = None,
        overlap: Tensor | None = None,
    ) -> Tensor | None:
        """What amplitudes ``first`` miss of frames at all ``ticks``, if the drift is on."""
        if not self.drift.lifetime:
            return None
        fitted = self.course(first, ticks, inputs)[..., None]
        return start - (fitted if overlap is None else overlap @ fitted)[..., 0]

    def amplitudes(
        self,
        start: Tensor,
        ticks: Tensor,
        inputs: Tensor | None = None,
        overlap: Tensor | None = None,
    ) -> Tensor:
        """q at every tick, complex ``(batch, time, modes)``.

        Args:
            start: ``(batch, k, features)`` at the first k ticks.
            ticks: ``(batch, time)`` or ``(1, time)``, in steps from 0.
            inputs: ``(batch, time, channels)``.
            overlap: See ``normal_equations``. ``start`` is then over the same sensors.
        """
        known = start.shape[1]
        if self.encoder is None:
            opening = None if inputs is None else inputs[:, :known]
            return self.advance(
                self.encode(start, ticks[:, :known], opening, overlap), ticks, inputs
            )
        if overlap is not None:
            present = overlap.diagonal(dim1=-2, dim2=-1) > 0
            start = (overlap.pinverse(1e-3) @ start[..., None])[..., 0].where(present, torch.nan)
        first, slow = self.encoder(start, ticks)
        return self.advance(first, ticks, inputs, slow)

    def encode(
        self,
        start: Tensor,
        ticks: Tensor,
        inputs: Tensor | None = None,
        overlap: Tensor | None = None,
        guess: Tensor | None = None,
    ) -> Tensor:
        """The most probable q at tick 0, complex ``(batch, modes)``, for frames at all ``ticks``.

        What the frames leave open, such as the velocity behind one displacement, is settled by
        how the amplitudes were distributed in the data, around ``guess`` ``(batch, 2 modes)`` or 0.
        """
        known: Tensor = self.offset
        if inputs is not None:
            rest = torch.zeros_like(self.mixing[:1])
            known = self.decode(self.advance(rest, ticks, inputs), inputs)
        known = known if overlap is None else (overlap @ known[..., None])[..., 0]
        decays = self._growth(ticks)
        matrix, right = normal_equations(self.mixing, decays, start - known, overlap)
        right = right if guess is None else right + guess @ self.precision
        return to_complex(torch.linalg.solve(matrix + self.precision, right[..., None])[..., 0])

    def advance(
        self, first: Tensor, ticks: Tensor, inputs: Tensor | None = None, slow: Tensor | None = None
    ) -> Tensor:
        """q at every tick from q at tick 0, under known ``inputs`` and ``slow`` forcing."""
        free = first[:, None] * self._growth(ticks)
        if not len(self.gain_parts):
            return free
        drives = [] if inputs is None else [self.standard_inputs(inputs)]
        drive = torch.cat(drives if slow is None else [*drives, slow], dim=2) @ self.gain_parts
        return free + forced_response(self.poles(), ticks, to_complex(drive))

    def decode(self, amplitudes: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Complex ``(..., modes)`` to ``(..., features)``."""
        features = self.offset + to_real(amplitudes) @ to_real(self.mixing.conj()).T
        if inputs is None:
            return features
        return features + self.standard_inputs(inputs) @ self.feedthrough.T

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        """Inputs in the units that the gains expect."""
        return (inputs.double() - self.input_mean) / self.input_scale

    def _growth(self, ticks: Tensor) -> Tensor:
        return growth(self.poles(), ticks, self.reach)


def _numbers(name: str, given: Any) -> Tensor:
    """``given`` as a finite complex tensor."""
    with suppress(TypeError, ValueError):
        if (numbers := torch.as_tensor(given, dtype=torch.cdouble)).isfinite().all():
            return numbers
    raise InputError(f"{name} is {given!r}. Pass an array of finite numbers.")


def _is_real(given: object) -> bool:
    return isinstance(given, Tensor) and given.is_floating_point()


def _parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.double())
