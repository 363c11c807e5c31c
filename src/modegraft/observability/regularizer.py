"""The observability regularizer: its options, its schedule and its state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from modegraft.errors import InputError, check_count
from modegraft.latents import Latents
from modegraft.observability import monitor as metrics
from modegraft.observability import reference
from modegraft.observability.data_modes import DataModes
from modegraft.observability.default import DefaultForm, Subspace
from modegraft.observability.dictionaries import Dictionary, check_dictionary
from modegraft.observability.feed import FeedGuard
from modegraft.observability.koopman import Modes, mode_table
from modegraft.observability.ranks import Ranks
from modegraft.observability.replay import CAPACITY, ReplayBuffer
from modegraft.observability.sampling import Run, Sampler, successive
from modegraft.observability.schedule import PERIOD, Schedule

if TYPE_CHECKING:
    from pandas import DataFrame

TRANSITION_EVERY = 4 * PERIOD
METRIC_ROWS = 1024
MAX_HISTORY = 512


class ObservabilityRegularizer:
    """Keeps a latent state rich enough to tell its Koopman modes apart.

    Args:
        modes: How many modes to keep apart, a conjugate pair counting as one. The default form
            chooses for itself, and the reference form takes 4.
        total_steps: The length of training, in calls.
        weight: Multiplies the whole penalty.
        form: ``"default"`` asks the latent to observe the modes of its input, spreads it early in
            training and then holds a floor. ``"reference"`` is -log(σ_min(A)² + δ) + α‖AᵀA - I‖²
            for the latent's own modes A at a few states, and the geometric terms.
        monitor: Whether to measure only. The penalty is then 0.
        dictionary: The features in which the latent's modes are sought: ``"linear"`` (default
            form), ``"polynomial"`` (reference form), ``"fourier"``, ``"rbf"``, or a torch function
            from float64 states ``(rows, dim)`` to ``(rows, features)``.
        geometry: The relative weight of the zero-level and critical-point terms: 0 in the default
            form, 1 in the reference form.
        data_modes: Whether the default form uses the modes of the input, where it can see them.
        samples: How many states the reference form samples. By default, one for each channel.
        differentiable: Whether the reference form lets gradients through EDMD.
        distributed: Whether the processes of a running ``torch.distributed`` group train one model,
            and so pool their states. Each must then take every step.
    """

    def __init__(
        self,
        *,
        modes: int | None = None,
        total_steps: int = 1000,
        weight: float = 1.0,
        form: str = "default",
        monitor: bool = False,
        dictionary: Dictionary | None = None,
        geometry: float | None = None,
        data_modes: bool = True,
        samples: int | None = None,
        differentiable: bool = False,
        distributed: bool = True,
    ) -> None:
        if form not in ("default", "reference"):
            raise InputError(f"form is {form!r}. Pass 'default' or 'reference'.")
        self.reference = form == "reference"
        if not self.reference and (samples is not None or differentiable):
            raise InputError(
                "samples and differentiable belong to the reference form. "
                "Pass form='reference' too, or leave them out."
            )
        usual = (reference.MODES, "polynomial") if self.reference else (None, "linear")
        self.count = usual[0] if modes is None else check_count("modes", modes, 1, CAPACITY)
        self.dictionary = check_dictionary(usual[1] if dictionary is None else dictionary)
        monitor = _check_flag("monitor", monitor)
        self.schedule = Schedule(check_count("total_steps", total_steps), monitor)
        self.weight = _check_weight("weight", weight) * (not monitor)
        self.geometry = _check_weight("geometry", self.reference if geometry is None else geometry)
        self.samples = None if samples is None else check_count("samples", samples)
        self.differentiable = _check_flag("differentiable", differentiable)
        self.uses_data = _check_flag("data_modes", data_modes)
        self.distributed = _check_flag("distributed", distributed)
        self.buffer, self.data = ReplayBuffer(), DataModes(self.count)
        self._records: list[dict[str, float]] = []
        self._default, self._feed = DefaultForm(), FeedGuard()
        self._width: int | None = None
        self._modes: Modes | None = None
        self._survey: dict[str, float] = {}
        self._measured: dict[str, float] = {}
        self._latest: tuple[Tensor, list[tuple[Any, ...]]] | None = None

    def __call__(
        self, states: Tensor, t: Tensor | None = None, inputs: Tensor | None = None
    ) -> Tensor:
        """Take a step, and return the 0-d penalty.

        Args:
            states: ``(batch, time, *latent)``.
            t: ``(time,)``.
            inputs: ``(batch, time, *frame)``, the data that each state was computed from.
        """
        if not isinstance(states, Tensor) or not isinstance(inputs, Tensor | None):
            raise InputError("states or inputs is not a tensor. Pass tensors, for the gradient.")
        if not states.numel():
            raise InputError(f"states has shape {tuple(states.shape)}. Pass at least one state.")
        times = None if t is None else torch.as_tensor(t)
        passes = [Latents(states, times, inputs=None if inputs is None else inputs.detach())]
        self.update(passes)
        return self.loss(passes)

    @torch.no_grad()
    def update(self, passes: Sequence[Latents]) -> None:
        """Count the step, feed the replay buffer, and refresh the modes and metrics when due."""
        self._check_width(passes)
        schedule = self.schedule
        schedule.step += 1
        if not (schedule.reviews or schedule.surveys):
            return
        sampler = self._sampler()
        steps = schedule.surveys or schedule.every(TRANSITION_EVERY)
        uses_modes = self.weight and (self.count or self.geometry)
        refresh = uses_modes and schedule.every(PERIOD)
        self.buffer.add(sampler.pairs(successive(passes, bool(steps or refresh))))
        if self.uses_data:
            self.data.update(passes, schedule.step, sampler)
        found = Modes.refresh(self.dictionary, self.buffer) if refresh or schedule.surveys else None
        self._modes = found if refresh else self._modes
        if schedule.reviews and self.weight and not self.reference:
            self._default.review(passes, schedule.early, self._subspace(), sampler)
        if schedule.reviews:
            self._feed.review(passes, schedule.early, sampler)
        if schedule.surveys:
            fresh = metrics.mode_metrics(found, self.buffer, self.count)
            fresh |= metrics.expansion_metrics(passes)
            # The keys of the first step stay, whatever later passes look like.
            self._survey = {k: fresh.get(k, v) for k, v in (self._survey or fresh).items()}

    def loss(self, passes: Sequence[Latents]) -> Tensor:
        """The 0-d penalty under the present modes and weight."""
        first, terms = passes[0].states, self._terms(passes) if self.weight else []
        dtype = torch.float64 if first.dtype in (torch.float64, torch.cdouble) else torch.float32
        if terms:
            total = (self.weight * sum(terms[1:], terms[0])).to(dtype)
        elif self.schedule.reviews:
            # An empty sum is a 0 that reaches the weights, even where the states are not finite.
            total = first[:0].sum().real.to(dtype)
        else:
            total = first.new_zeros((), dtype=dtype, requires_grad=True)
        kept = [(one.states.detach(), one.field, one.inputs, one.density) for one in passes]
        self._latest, self._measured = (total.detach(), kept), {}
        if self.schedule.records:
            self._records = self._with_latest(self.metrics())
            if len(self._records) > MAX_HISTORY:
                del self._records[1:-1:2]
        return total

    def metrics(self) -> dict[str, float]:
        """Figures of this process's latest batch, and the latest survey. Empty at first."""
        if self._latest is not None and not self._measured:
            total, kept = self._latest
            passes = [Latents(z, field=f, inputs=x, density=d) for z, f, x, d in kept]
            states = Sampler(Ranks(), 0).rows([Run.of(one) for one in passes], METRIC_ROWS)
            self._measured = {
                "penalty": float(total),
                "weight": self.weight * (1.0 if self.reference else self.schedule.early),
                **metrics.variance_metrics(states),
                "pairs": float(len(self.buffer)),
                "feed_spread_kept": self._feed.kept,
                **self.data.metrics(passes),
                **self._survey,
            }
        return dict(self._measured)

    def history(self) -> list[dict[str, float]]:
        """``metrics`` with their ``step``: now and then, and with a fresh survey at the latest."""
        if self._latest is None or self.schedule.surveys:
            return list(self._records)
        found = Modes.refresh(self.dictionary, self.buffer)
        fresh = metrics.mode_metrics(found, self.buffer, self.count)
        return self._with_latest(self.metrics() | fresh)

    def modes(self) -> DataFrame:
        """The Koopman modes of the replay buffer, by rising frequency."""
        pairs = self.buffer.pairs()
        if pairs is None:
            raise InputError(
                "No pairs of successive latent states have been seen. Call penalty() after a "
                "forward pass that spans two times or more, or attach with transition=."
            )
        with torch.no_grad():
            return mode_table(self.dictionary, pairs, self.count)

    def state_dict(self) -> dict[str, Any]:
        """Everything needed to resume, as tensors and plain values."""
        return {
            "schedule": dict(vars(self.schedule)),
            "width": self._width,
            "pairs": self.buffer.tables(),
            "default": dict(vars(self._default)),
            "feed": self._feed.state_dict(),
            "modes": self._modes and self._modes.state(),
            "data": self.data.state_dict(),
            "survey": dict(self._survey),
            "records": list(self._records),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from ``state_dict``."""
        self.schedule.step = state["schedule"]["step"]
        self._default = DefaultForm(**state.get("default", {}))
        self._feed = FeedGuard.restored(state.get("feed", {}))
        self._width = state.get("width")
        self.buffer.restore(state["pairs"])
        self._modes = Modes.restore(self.dictionary, state["modes"])
        self.data.load_state_dict(state["data"])
        self._survey, self._records = dict(state["survey"]), list(state["records"])

    def _terms(self, passes: Sequence[Latents]) -> list[Tensor]:
        schedule, modes, terms = self.schedule, self._modes, []
        if not self.reference and not self._default.idles(schedule):
            if schedule.step < 0:
                with torch.no_grad():
                    self._default.review(passes, 1.0, Subspace(), self._sampler())
            term = self._default.loss(passes, schedule, self.data, self._subspace(), self._ranks())
            terms += [] if term is None else [term]
        if not self.reference:
            terms += self._feed.terms(passes, schedule, self._ranks())
        geometric = self.geometry and schedule.every(PERIOD)
        if modes is None or not (self.reference or geometric):
            return terms
        runs, sampler = [Run.of(one) for one in passes], self._sampler()
        if self.differentiable:
            modes = reference.live_modes(modes, passes, sampler)
        if self.reference:
            terms += reference.separation_term(modes, self.count, runs, self.samples, sampler)
        if geometric:
            found = reference.geometric_terms(modes, self.count, runs, self.buffer.spread, sampler)
            terms += [self.geometry * term for term in found]
        return terms

    def _with_latest(self, figures: dict[str, float]) -> list[dict[str, float]]:
        step = self.schedule.step + 1.0
        return [*(old for old in self._records if old["step"] < step), {"step": step} | figures]

    def _ranks(self) -> Ranks:
        return Ranks.joined() if self.distributed else Ranks()

    def _sampler(self) -> Sampler:
        """Seeded by the step, so that every evaluation within one step draws alike."""
        return Sampler(self._ranks(), self.schedule.step + 1)

    def _subspace(self) -> Subspace:
        return Subspace(self._modes if self.count else None, self.count)

    def _check_width(self, passes: Sequence[Latents]) -> None:
        for one in passes:
            width = one.states.shape[2] if one.field else math.prod(one.states.shape[2:])
            if self._width not in (None, width):
                raise InputError(
                    f"The latent state had {self._width} dimensions and now has {width}. Attach "
                    "at a site whose output is (batch, time, *latent) with a fixed latent size, "
                    "and resume at the site that was saved."
                )
            self._width = width


def _check_weight(name: str, value: float) -> float:
    if not isinstance(value, Real) or not 0 <= value < math.inf:
        raise InputError(f"{name} is {value!r}. Pass a finite number of at least 0.")
    return float(value)


def _check_flag(name: str, value: bool) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)
