"""Wrap the operators that take their points with each call."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from modegraft import Adapter, AdapterOptions, InputError
from modegraft.adapter import Rollout
from modegraft_plugins.neuralop.points import lattice, transfer
from modegraft_plugins.neuralop.timing import Timing


class WrappedCloud(Adapter):
    """Frames are ``(*points, channels)`` at ``coords``. A call's own points are interpolated.

    The operator always works on one latent grid: its integrals are plain sums, so what it has
    learned holds for no other. Inside a module of the user's, that module supplies the points.
    """

    host: Any
    takes_processor = True

    def __init__(self, host: nn.Module, options: AdapterOptions) -> None:
        super().__init__(host, options)
        assert options.frame is not None
        self.timing, self.frame, self.bare = Timing(options), options.frame, options.root is host
        if not self.bare:
            return
        coords, dim = options.coords, self.host.gno_coord_dim
        expected = math.prod(self.frame[:-1]), dim
        if coords is None or coords.shape != expected:
            raise InputError(
                f"A {type(host).__name__} needs frames (points, channels) and their coords. For "
                f"frames of shape {self.frame}, pass coords of shape {expected}; got "
                f"{None if coords is None else tuple(coords.shape)}."
            )
        self.coords, self.lattice = coords, self.latent_grid(coords)

    def latent_grid(self, coords: Tensor) -> Tensor:
        """The regular points ``(*sides, dim)`` of the operator's Fourier layers."""
        raise NotImplementedError

    def apply(self, values: Tensor) -> Tensor:
        """The operator from ``(batch, points, channels)`` at ``coords`` to the same points."""
        raise NotImplementedError

    def answer(self, rollout: Rollout, *args: Any, **kwargs: Any) -> Any:
        """``call``, in the bare operator's signature."""
        raise NotImplementedError

    def respond(self, frames: Tensor) -> Tensor:
        if not self.bare:
            return self.options.root(frames[:, -1])
        return self.apply(frames[:, -1].flatten(1, -2)).unflatten(1, self.frame[:-1])

    def predict(self, frame: Tensor, step: float) -> Tensor:
        return self.timing.raw_output(self.respond(self.timing.model_input(frame)[:, None]))

    def call(self, rollout: Rollout, *args: Any, **kwargs: Any) -> Any:
        if self.bare:
            return self.answer(rollout, *args, **kwargs)

        def normalised(frame: Tensor, t: Any, earlier: Any = None) -> Tensor:
            later = rollout(self.timing.raw_input(frame), t)[:, -1]
            return self.timing.model_output(later)[:, None]

        return super().call(normalised, *args, **kwargs)

    def _next(self, rollout: Rollout, given: Tensor | None, points: Tensor, *unused: Any) -> Tensor:
        """From ``(batch, *points, channels)`` to the next frame, flattened, at ``coords``."""
        if any(one is not None for one in unused):
            raise InputError(
                "The call has latent_features or ada_in, which a wrapped operator's forecasts "
                "would lack. Wrap a module of yours that supplies them."
            )
        expected = points.numel() // points.shape[-1], self.frame[-1]
        if given is None or given.ndim < 3 or given.flatten(1, -2).shape[1:] != expected:
            raise InputError(
                f"The input is {None if given is None else tuple(given.shape)}. Pass a batch with "
                f"{expected[1]} channels at each of the call's {expected[0]} input points."
            )
        raw = transfer(self.timing.raw_input(given).flatten(1, -2), points, self.coords)
        return rollout(raw.reshape(-1, *self.frame), None)[:, -1].flatten(1, -2)

    def _at(self, values: Tensor, points: Tensor) -> Tensor:
        return self.timing.model_output(transfer(values, self.coords, points))


class WrappedGino(WrappedCloud):
    def latent_grid(self, coords: Tensor) -> Tensor:
        radius = min(self.host.in_gno_radius, self.host.out_gno_radius)
        return lattice(coords, radius, self.host.fno_blocks.n_modes)

    def apply(self, values: Tensor) -> Tensor:
        points = self.coords.to(values)[None]
        return self.host(points, self.lattice.to(values)[None], points, values)

    def answer(
        self,
        rollout: Rollout,
        input_geom: Tensor,
        latent_queries: Tensor,
        output_queries: Tensor | dict[str, Tensor],
        x: Tensor | None = None,
        latent_features: Tensor | None = None,
        ada_in: Tensor | None = None,
        **_: Any,
    ) -> Any:
        later = self._next(rollout, x, input_geom, latent_features, ada_in)
        if isinstance(output_queries, dict):
            return {name: self._at(later, points) for name, points in output_queries.items()}
        return self._at(later, output_queries)


class WrappedFnogno(WrappedCloud):
    """Its input is on a grid. Frames that are not are interpolated onto one."""

    def latent_grid(self, coords: Tensor) -> Tensor:
        if len(self.frame) == coords.shape[1] + 1:
            return coords.reshape(*self.frame[:-1], -1)
        return lattice(coords, self.host.gno_radius, self.host.fno_blocks.n_modes)

    def apply(self, values: Tensor) -> Tensor:
        grid, points = self.lattice.to(values), self.coords.to(values)
        fields = transfer(values, self.coords, self.lattice).unflatten(1, grid.shape[:-1])
        if self.host.gno_batched:
            return self.host(grid, points, fields)
        return torch.stack([self.host(grid, points, field) for field in fields])

    def answer(
        self,
        rollout: Rollout,
        in_p: Tensor,
        out_p: Tensor,
        f: Tensor,
        ada_in: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        batched = self.host.gno_batched
        output = self._at(self._next(rollout, f if batched else f[None], in_p, ada_in), out_p)
        return output if batched else output[0]
