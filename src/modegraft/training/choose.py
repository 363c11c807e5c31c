"""Build the form that was asked for, or the cheapest that does as well on held-out data."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from modegraft.adapter import Adapter, Role
from modegraft.building.coupled import coupled_models
from modegraft.building.hosted import with_encoder, with_forcing, with_signature
from modegraft.building.linear import assembled, reference
from modegraft.building.sited import with_site
from modegraft.building.state import State
from modegraft.coupling.hidden import CONTEXT
from modegraft.data.grid import Grid
from modegraft.data.trajectories import Trajectories
from modegraft.data.windows import split
from modegraft.errors import InputError, ModegraftWarning
from modegraft.modal.direct import DirectFit, fit_linear, fit_state
from modegraft.modal.growth import GrowthError, still_grows
from modegraft.model import ModalModel
from modegraft.motion.field import FieldLoop
from modegraft.motion.site import SiteLoop
from modegraft.taps import Tap
from modegraft.training.errors import EXACT, Trial, mean_score
from modegraft.training.symmetry import Symmetry, find_symmetry
from modegraft.verdict import Columns, Verdict

Form = Literal["default", "free", "coupling", "host", "reference"]

NAMES = {"free": "free decay", "coupling": "the coupling", "host": "the host in the loop"}
# A dearer form must bring the error below this share of a cheaper one's.
BETTER = 0.9
# Without a host the modal table is the point, and the linear fit gives the best one.
FAR_BETTER = 0.5
DEFAULT_STEPS = 1800
PROBE_STEPS = 200
NO_GAIN = 0.95
# Full training gains about this much on a probe.
WITHIN_REACH = 5
# The share of training that is on single steps. Modes in a latent, and a host on top of a law,
# get single steps right early, and go wrong in how their errors add up.
MOSTLY_SINGLE, MOSTLY_ROLLOUTS = 0.9, 0.4
INTERVALS = 2**62, 32, 16, 8, 4, 2, 1


@dataclass
class Chooser:
    """The arguments of ``fit``, with a grid and an adapter in place of the points and the host."""

    data: Trajectories
    adapter: Adapter | None
    grid: Grid
    count: int | None
    role: Role | None
    site: str | None
    form: Form
    steps: int | None
    seed: int
    trainer: Mapping[str, Any]
    interrupted: bool = False

    def model(self) -> ModalModel:
        """The model, trained unless ``steps`` is 0."""
        adapter = self.adapter
        if self.form == "reference":
            return self._trained(reference(self.data, self.grid, self.count))
        if adapter is None:
            return self._without_host()
        # Whoever gives the host a role or a regularizer wants it trained.
        grafted = any(Tap.on(module) for module in adapter.options.root.modules())
        if self.site is not None:
            return self._with_site(adapter, self.site)
        if self.role or grafted or (self.steps == 0 and self.form == "default"):
            return self._trained(self._wrapped(adapter))
        if adapter.role == "forcing":
            return self._with_host(adapter)
        model = self._without_host()
        if self.form == "host" or (self.form == "default" and model.form == "free"):
            return self._trained(self._wrapped(adapter))
        return with_signature(model, adapter)

    @cached_property
    def _linear(self) -> DirectFit:
        return fit_linear(self.data, self.grid, self.count)

    def _wrapped(self, adapter: Adapter) -> ModalModel:
        if (self.role or adapter.role) == "encoder":
            return with_encoder(self._linear, adapter)
        return with_forcing(State(fit_state(self.data, self.grid, self.count)), adapter)

    def _without_host(self) -> ModalModel:
        """Free decay if that leaves only noise, and else a coupling if that is far better."""
        may_couple = self.form == "coupling" or (self.form == "default" and self.steps != 0)
        data, refusal = self.data, None
        try:
            linear = None if self.form == "coupling" else self._linear
        except GrowthError as error:
            if not may_couple:
                raise
            linear, refusal = None, error
        if linear is not None:
            free, data = assembled(linear), linear.data
            free.verdict.errors = partial(_refitted, linear.coefficients(), self.count)
            if may_couple and linear.leaves_noise:
                free.verdict.reason = "Chose free decay, because what it leaves looks like noise."
            if not may_couple or linear.leaves_noise:
                return free
        state = State(fit_state(data, self.grid, self.count, sensors=True))
        if refusal is not None and still_grows(state.found.series):
            raise refusal
        if linear is None:
            free = assembled(state.found)
        most, rest = split(data)
        trials = [Trial(rest, state.found.basis, known) for known in (1, CONTEXT)]
        coupled = self._coupled(state, trials)
        model = self._chosen(trials, free, coupled, FAR_BETTER)
        if model is free and refusal is not None:
            raise refusal
        if model is free and coupled:
            # That fit has seen the held-out part, and many modes can learn it by heart.
            if (blind := _blind(most, self.grid, self.count)) is not None:
                learnt = mean_score(trials, free) < FAR_BETTER * mean_score(trials, blind)
                model = self._chosen(trials, blind, coupled, BETTER if learnt else FAR_BETTER)
                free.verdict.reason = blind.choice
            return free if model is blind else model
        return model

    def _with_host(self, adapter: Adapter) -> ModalModel:
        """The cheapest form that is as good. A host that is not chosen keeps its weights."""
        state = State(fit_state(self.data, self.grid, self.count))
        trial, free = Trial(split(self.data)[1], state.found.basis), assembled(state.found)
        free.lattice, hosted = state.lattice, with_forcing(state, adapter)
        assert hosted.link is not None
        own = trial.columns(host=hosted)["host"] if hosted.link.fluent else None
        coupled = [] if self.form == "free" else self._coupled(state, [trial])
        model = cheap = self._chosen([trial], free, coupled, BETTER)
        if self.form == "host" or (self.form == "default" and trial.score(cheap) > EXACT):
            given, reason = copy.deepcopy(hosted.state_dict()), cheap.choice
            laws = [one.loop.coupling for one in coupled if isinstance(one.loop, FieldLoop)]
            ways = [with_forcing(state, adapter, law) for law in laws[:1] if own is None] + [hosted]
            best = self._best_hosted(ways, state, trial, cheap)
            if (model := self._chosen([trial], cheap, [best], BETTER)) is cheap:
                cheap.verdict.reason = (
                    f"{reason} The host in the loop gains too little: "
                    f"{trial.score(best):.3g} against {trial.score(cheap):.3g}."
                )
                hosted.load_state_dict(given)
        model.verdict.errors = trial.columns(model=model)
        if own is not None and len(own) == len(model.verdict.errors["model"]):
            model.verdict.errors["host"] = own
        return with_signature(model, adapter)

    def _best_hosted(
        self, ways: list[ModalModel], state: State, trial: Trial, rival: ModalModel
    ) -> ModalModel:
        """Train the host briefly on top of a law and on its own, and go on with the better.

        It is never put on top of a polynomial, whose many terms it would have to undo.
        """
        steps, host = self.steps or DEFAULT_STEPS, ways[0].host
        assert host is not None
        if steps < 2 * PROBE_STEPS * len(ways):
            return self._trained(ways[0])
        given, limit, tried = copy.deepcopy(host.state_dict()), trial.score(rival), []
        for way in ways:
            host.load_state_dict(given)
            score = trial.score(self._trained(way, PROBE_STEPS))
            tried.append((score, way, copy.deepcopy(host.state_dict())))
            # If a law or free decay is the best so far, the host has just tried for what it misses.
            same = isinstance(rival.loop, FieldLoop | None)
            if self.form == "default" and same and way is ways[0] and score > NO_GAIN * limit:
                return way
        score, way, weights = min(tried, key=lambda one: one[0])
        host.load_state_dict(weights)
        if self.form == "default" and score > WITHIN_REACH * limit:
            return way
        steps -= PROBE_STEPS * len(ways)
        if way is ways[-1]:
            return self._trained(way, steps)
        return self._trained(way, 2 * steps // 3, MOSTLY_ROLLOUTS, find_symmetry(way, state))

    def _coupled(self, state: State, trials: list[Trial]) -> list[ModalModel]:
        """The couplings that are found by the time that one leaves only noise, the best first."""
        found: dict[ModalModel, float] = {}
        try:
            for model in coupled_models(state, hidden=trials[-1].known > 1):
                # Each has more terms than the one before, and must earn them.
                found[model] = mean_score(trials, model) / BETTER ** len(found)
                if trials[-1].is_noise(model):
                    break
        except KeyboardInterrupt:
            self.interrupted = True
        if not found and self.form == "coupling":
            raise InputError(
                "form is 'coupling', but none forecasts the held-out data better than a linear "
                "step. Leave form out, or pass more data."
            )
        return sorted(found, key=found.__getitem__)

    def _chosen(
        self, trials: list[Trial], cheap: ModalModel, dearer: list[ModalModel], margin: float
    ) -> ModalModel:
        """``cheap`` or the first of ``dearer``, with the reason."""
        if not dearer:
            if self.form == "default":
                cheap.verdict.reason = "Chose free decay, because no coupling was found."
            return cheap
        dear = dearer[0]
        scores = {one: mean_score(trials, one) for one in (cheap, dear)}
        wins = self.form == dear.form or scores[dear] < margin * scores[cheap]
        model, other = (dear, cheap) if wins else (cheap, dear)
        starts = f", over starts of 1 and of {trials[-1].known} frames" * (trials[-1].known > 1)
        model.verdict.reason = (
            f"Chose {NAMES[model.form]}{', as asked' * (self.form == model.form)}. Its held-out "
            f"error is {scores[model]:.3g}, against {scores[other]:.3g} for {NAMES[other.form]}"
            f"{starts}."
        )
        if wins:
            model.verdict.errors = trials[-1].columns(model=model)
        return model

    def _with_site(self, adapter: Adapter, site: str) -> ModalModel:
        """Modes in the host's latent, encoded anew no more often than the held-out error needs."""
        state = State(fit_state(self.data, self.grid, None))
        model, steps = with_site(state, adapter, site, self.count), self.steps
        if steps == 0:
            return model
        if not _site_loop(model).leads and (early := (steps or DEFAULT_STEPS) // 4):
            # Once the host can encode, a direct fit finds its poles better than descent does.
            model = self._trained(model, early, MOSTLY_ROLLOUTS)
            model, steps = (
                with_site(state, adapter, site, self.count, model),
                (steps or DEFAULT_STEPS) - early,
            )
        model, scores = self._trained(model, steps, MOSTLY_ROLLOUTS), {}
        trial = Trial(split(self.data)[1], model.basis)
        for interval in INTERVALS:
            _site_loop(model).interval.fill_(interval)
            scores[interval] = trial.score(model)
        interval = next(n for n in INTERVALS if BETTER * scores[n] <= min(scores.values()))
        _site_loop(model).interval.fill_(interval)
        often = "only at the start" if interval == INTERVALS[0] else f"every {interval} steps"
        reason = f"Chose to encode {often}. The held-out error is {scores[interval]:.3g}."
        model.verdict = Verdict(reason, trial.columns(model=model))
        return model

    def _trained(
        self,
        model: ModalModel,
        steps: int | None = None,
        single: float = MOSTLY_SINGLE,
        symmetry: Symmetry | None = None,
    ) -> ModalModel:
        if self.steps == 0 or self.interrupted:
            return model
        from modegraft.training.fit import train

        steps = steps or self.steps or DEFAULT_STEPS
        trial, self.interrupted = train(
            model, self.data, steps, self.seed, self.trainer, single, symmetry
        )
        model.verdict.errors = trial.columns(model=model)
        return model


def _site_loop(model: ModalModel) -> SiteLoop:
    assert isinstance(model.loop, SiteLoop)
    return model.loop


def _blind(most: Trajectories, grid: Grid, count: int | None) -> ModalModel | None:
    """Free decay, fitted to the part of the data that is not held out, if that is enough."""
    with suppress(InputError), warnings.catch_warnings(action="ignore", category=ModegraftWarning):
        return assembled(fit_linear(most, grid, count))
    return None


def _refitted(data: Trajectories, count: int | None) -> Columns:
    """The errors of a linear fit that has not seen the held-out part of these coefficients."""
    most, rest = split(data)
    if most is rest or (model := _blind(most, Grid.plain(data.frame, [0]), count)) is None:
        return {}
    plain = copy.deepcopy(model.basis)
    plain.scale.fill_(1)
    return Trial(rest, plain, CONTEXT, 512).columns(model=model)
