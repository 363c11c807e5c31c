"""Find a local law in fields: choose terms by regression, then fit them to rollouts."""

import math

import torch
from torch import Tensor, fft

from modegraft.coupling.library import candidates, chosen
from modegraft.coupling.local import Law, LawStep
from modegraft.coupling.marquardt import Solver, damped, descend, misfit, octaves
from modegraft.coupling.terms import Products, Spectral, multiplier, wavenumbers
from modegraft.data.windows import Batch, Windows

ROUNDS = 5
NEW_TERMS = 6
MAX_TERMS = 16
SOURCES = 8
# Grid values in one regression, and in one set of rollouts.
REGRESSION_VALUES = 100_000
ROLLOUT_VALUES = 160_000
HORIZON = 20
MAX_SUBSTEPS = 8
SIGNIFICANT = 40
# The share of the change between frames that the first regression may leave.
HOPELESS = 0.7
# In the logarithm of the mean square error.
WORTH = 0.003
CLEAR_GAIN = 0.03
EXACT = -22


class Discovery:
    """The search in windows of fields ``(channels, *space)`` whose values are about 1."""

    def __init__(self, train: Windows, held_out: Windows) -> None:
        self.train, (self.channels, *self.space) = train, train.frames.shape[1:]
        self.axes, self.size = tuple(range(-len(self.space), 0)), train.frames[0].numel()
        self.pairs = train.spread(max(REGRESSION_VALUES // self.size, 4), 2)
        self.check = self._windows(held_out, HORIZON, ROLLOUT_VALUES)
        power = self._power(self.pairs.frames.flatten(0, 1))
        # White noise is the floor both of the spectrum and of its change from frame to frame.
        floor = power.minimum(self._power(self.pairs.frames.diff(dim=1)[:, 0]) / 2)
        self.noise = floor.flatten(1).quantile(0.25, dim=1)[:, *[None] * len(self.space)]
        self.clarity = self._clarity(self.pairs.frames.flatten(0, 1))
        self._unexplained = 1.0
        self.quiet = (power < 1.5 * self.noise + 1e-12 * power.max()).all(0)

    def search(self) -> Law | None:
        """The law that forecasts the held-out windows best."""
        law = Law((), torch.zeros(0).double())
        best, least = None, self._cost(law, self.check)
        for round_ in range(ROUNDS):
            if (grown := self._grown(law)) is None:
                break
            if round_ == 0:
                if self._unexplained > HOPELESS:
                    return None
                short = self._windows(self.train, 3, ROLLOUT_VALUES // 4)
                grown = self._fitted(self._stepped(grown, short), short)
            batch = self._windows(self.train, HORIZON, ROLLOUT_VALUES)
            law = self._fitted(self._stepped(grown, batch), batch)
            gain = least - (error := self._cost(law, self.check))
            if gain > WORTH:
                best, least = law, error
            if gain < CLEAR_GAIN or error < EXACT:
                break
        return best

    def step(self, law: Law) -> Spectral:
        """What steps ``law``."""
        step = LawStep(law, (self.channels, *self.space), self.quiet)
        return step.function(self.pairs.inputs.shape[2])

    def _windows(self, windows: Windows, steps: int, values: int) -> Batch:
        steps = min(steps, windows.longest - 1, max(values // self.size // 4, 2))
        return windows.spread(max(values // self.size // steps, 2), steps + 1, least=steps + 1)

    def _power(self, fields: Tensor) -> Tensor:
        return fft.rfftn(fields, dim=self.axes).abs().square().mean(0)

    def _clarity(self, fields: Tensor) -> Tensor:
        """The share of each wave that is signal: the Wiener filter."""
        return (1 - self.noise / self._power(fields).clamp(min=1e-300)).relu()

    def _rollouts(self, law: Law, batch: Batch, coefficients: Tensor) -> Tensor:
        """Fields ``(laws, batch, horizons, channels, *space)`` at the horizons of ``octaves``."""
        first = batch.frames[:, 0]
        horizons = octaves(batch.frames.shape[1] - 1).tolist()
        # Noisy starts would be met with false damping.
        start, results = fft.rfftn(first, dim=self.axes) * self._clarity(first), []
        for row in coefficients:
            step, spectrum, kept = self.step(law._replace(coefficients=row)), start, []
            for tick in range(horizons[-1]):
                spectrum = step(spectrum, batch.inputs[:, tick])
                if tick + 1 in horizons:
                    kept.append(spectrum)
            results.append(fft.irfftn(torch.stack(kept, dim=1), self.space, self.axes))
        return torch.stack(results)

    def _cost(self, law: Law, batch: Batch) -> float:
        target = batch.frames[:, octaves(batch.frames.shape[1] - 1)]
        forecast = self._rollouts(law, batch, law.coefficients[None])[0]
        return float(misfit(forecast, target)[1].log().mean())

    def _grown(self, law: Law) -> Law | None:
        """``law`` with the terms that best explain what its single steps miss."""
        frames, inputs = self.pairs.frames, self.pairs.inputs[:, 0]
        clarity, spectra = self.clarity, fft.rfftn(frames, dim=self.axes)
        stepped = self.step(law)(spectra[:, 0], inputs)
        miss = (spectra[:, 1] - stepped).nan_to_num(0, 0, 0) * clarity
        library = candidates(self.channels, inputs.shape[1], self.space, self._sources(miss))
        library = list(dict.fromkeys(library + [term._replace(channel=0) for term in law.terms]))
        products, waves = Products(library, self.space), wavenumbers(self.space)
        # The trapezoidal rule has no bias from noise, and holds for stiff terms.
        evaluate = products.function(self.channels, inputs.shape[1])
        now, later = (evaluate(s * clarity, inputs) for s in spectra.unbind(1))
        values = (now + later) / 2
        rows = [products.rows.index(term.factors) for term in library]
        columns = values[:, rows] * torch.stack([multiplier(t.operator, waves) for t in library])
        found = dict(zip(law.terms, law.coefficients.tolist(), strict=True))
        left = []
        for channel in range(self.channels):
            design = torch.view_as_real(columns * clarity[channel]).transpose(0, 1).flatten(1)
            wanted = torch.view_as_real(miss[:, channel]).flatten()
            gram, right = design @ design.T, design @ wanted
            kept = [library.index(t._replace(channel=0)) for t in law.terms if t.channel == channel]
            total = float(wanted.square().sum())
            count = 2 * len(miss) * float(clarity[channel].square().sum()) + 1
            least = total * max(SIGNIFICANT / count, 1e-3)
            picked = chosen(gram, right, kept, least, min(NEW_TERMS, MAX_TERMS - len(kept)))
            changes = damped(gram[picked][:, picked], right[picked], 1e-12)
            left.append(1 - float(changes @ right[picked]) / max(total, 1e-300))
            for index, change in zip(picked, changes.tolist(), strict=True):
                term = library[index]._replace(channel=channel)
                found[term] = found.get(term, 0) + change
        self._unexplained = max(left)
        if len(found) == len(law.terms):
            return None
        return law._replace(
            terms=tuple(found), coefficients=torch.tensor([*found.values()]).double()
        )

    def _sources(self, miss: Tensor) -> list[tuple[int, ...]]:
        """The waves in which the miss most follows a constant or the inputs."""
        known = torch.cat([torch.ones(len(miss), 1), self.pairs.inputs[:, 0]], dim=1)
        follows = torch.tensordot(known.T.to(miss.dtype), miss, 1).abs().amax((0, 1))
        numbers = wavenumbers(self.space).flatten(1).T * torch.tensor(self.space) / math.tau
        strongest = follows.flatten().argsort(descending=True)[:SOURCES]
        return [tuple(row) for row in numbers[strongest].round().long().tolist()]

    def _stepped(self, law: Law, batch: Batch) -> Law:
        """``law`` with the substeps and the band that it needs."""
        least = self._cost(law, batch)
        other = law._replace(band=2 / 3 if law.band == 1 else 1.0)
        if (cost := self._cost(other, batch)) < least - WORTH:
            law, least = other, cost
        finer = law
        while finer.substeps < MAX_SUBSTEPS and least > EXACT:
            finer = finer._replace(substeps=2 * finer.substeps)
            if (cost := self._cost(finer, batch)) < least - CLEAR_GAIN:
                law, least = finer, cost
            elif least < 0:
                break
        return law

    def _fitted(self, law: Law, batch: Batch) -> Law:
        """The coefficients that fit the rollouts, without the terms that they do not need."""
        target = batch.frames[:, octaves(batch.frames.shape[1] - 1)]
        curvature = torch.zeros(0)

        def cost(coefficients: Tensor) -> float:
            return self._cost(law._replace(coefficients=coefficients), batch)

        def linearise(coefficients: Tensor) -> Solver:
            nonlocal curvature
            nudges = 1e-6 * coefficients.abs() + 1e-10
            laws = torch.cat([coefficients[None], coefficients + nudges.diag()])
            forecasts = self._rollouts(law, batch, laws)
            miss, errors = misfit(forecasts[0], target)
            weights = (errors * miss.numel()).rsqrt()[:, *[None] * (len(self.space) + 1)]
            slopes = ((forecasts[1:] - forecasts[0]) * weights).flatten(1).nan_to_num(0, 0, 0)
            slopes = slopes / nudges[:, None]
            curvature, pull = slopes @ slopes.T, slopes @ (miss * weights).flatten()
            return lambda damping: damped(curvature, pull, damping)

        for _ in range(2):
            steps = descend(law.coefficients, cost, linearise, 10, tolerance=WORTH)
            law = law._replace(coefficients=[law.coefficients, *steps][-1])
            pruned = _pruned(law, curvature, max(WORTH, SIGNIFICANT / target.numel()))
            if len(pruned.terms) in (0, len(law.terms)):
                break
            law = pruned
        return law


def _pruned(law: Law, curvature: Tensor, least: float) -> Law:
    """Drop terms, least useful first, while the others can make up for them to within ``least``."""
    scale = curvature.diagonal().clamp(min=1e-200).sqrt()
    inverse = torch.linalg.inv(curvature / scale / scale[:, None] + 1e-10 * torch.eye(len(scale)))
    values, kept = law.coefficients * scale, torch.ones(len(scale), dtype=torch.bool)
    while kept.any():
        costs = (values.square() / inverse.diagonal()).where(kept, torch.inf)
        if costs[index := costs.argmin()] > least:
            break
        share = inverse[index] / inverse[index, index]
        values, inverse = values - share * values[index], inverse - share.outer(inverse[index])
        kept[index] = False
    terms = tuple(term for term, keep in zip(law.terms, kept, strict=True) if keep)
    return law._replace(terms=terms, coefficients=(values / scale)[kept])
