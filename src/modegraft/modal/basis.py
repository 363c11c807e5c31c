"""The spatial basis: frames to a few coefficients and back."""

from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn

from modegraft.data.arrays import as_coords
from modegraft.data.grid import Grid
from modegraft.errors import InputError
from modegraft.modal.trunk import NetworkTrunk, SplineTrunk, check_inside


class Basis(nn.Module):
    """u = mean + scale Φa, with ΦᵀWΦ = I under the weights W, which sum to 1.

    Args:
        frame: The shape of a frame.
        grid: Its points.
        mean: ``(entries,)``, a flattened frame. NaN where nothing is known.
        scale: ``(entries,)``.
        weights: W, ``(entries,)``.
        table: Φ, ``(entries, rank)``.
        strength: ``(rank,)``, the typical size of each coefficient.
    """

    mean: Tensor
    scale: Tensor
    weights: Tensor
    fixed_table: Tensor
    strength: Tensor

    def __init__(
        self,
        frame: tuple[int, ...],
        grid: Grid,
        mean: Tensor,
        scale: Tensor,
        weights: Tensor,
        table: Tensor,
        strength: Tensor,
    ) -> None:
        super().__init__()
        self.frame, self.grid = frame, grid
        buffers = {"mean": mean, "scale": scale, "weights": weights / weights.sum()}
        for name, value in (buffers | {"fixed_table": table, "strength": strength}).items():
            self.register_buffer(name, value.to(mean.dtype).contiguous())

    @property
    def table(self) -> Tensor:
        """Φ, ``(entries, rank)``."""
        return self.fixed_table

    def standardize(self, frames: Tensor) -> Tensor:
        """``(..., *frame)`` to ``(..., entries)``, centred and scaled."""
        flat = frames.reshape(*frames.shape[: frames.ndim - len(self.frame)], len(self.mean))
        return ((flat - self.mean) / self.scale).to(self.mean.dtype)

    def project(self, standard: Tensor) -> Tensor:
        """ΦᵀWu: standardized ``(..., entries)`` to ``(..., rank)``, in float64."""
        return ((standard.to(self.mean.dtype) * self.weights) @ self.table).double()

    def overlap(self, seen: Tensor) -> Tensor:
        """ΦᵀWΦ over the entries that are ``seen``: ``(..., entries)`` to ``(..., rank, rank)``."""
        table, weights = self.table.double(), (seen * self.weights).double()
        grams = [table.T @ (table * w[:, None]) for w in weights.reshape(-1, len(table))]
        return torch.stack(grams).reshape(*seen.shape[:-1], table.shape[1], -1)

    def flat(self, coefficients: Tensor) -> Tensor:
        """Φa: ``(..., rank)`` to standardized ``(..., entries)``."""
        return coefficients.to(self.mean.dtype) @ self.table.T

    def restore(self, standard: Tensor) -> Tensor:
        """The inverse of ``standardize``."""
        flat = torch.addcmul(self.mean, self.scale, standard.to(self.mean.dtype))
        return flat.reshape((*flat.shape[:-1], *self.frame))

    def frames(self, coefficients: Tensor) -> Tensor:
        """``(..., rank)`` to ``(..., *frame)``, in the data's units."""
        rows = coefficients.to(self.mean.dtype).flatten(0, -2)
        flat = torch.addmm(self.mean, rows, (self.table * self.scale[:, None]).T)
        return flat.reshape((*coefficients.shape[:-1], *self.frame))

    def shapes(self, mixing: Tensor) -> Tensor:
        """Complex ``(rank, modes)`` to ``(modes, entries)``, in the data's units."""
        return mixing.T @ (self.table * self.scale[:, None]).T.to(mixing.dtype)

    def orthonormality(self) -> Tensor:
        """‖ΦᵀWΦ - I‖²_F."""
        table = self.table
        gram = einsum(self.weights, table, table, "n, n r, n s -> r s")
        return (gram - torch.eye(len(gram), device=gram.device)).square().sum()

    def truncate(self, rank: int) -> None:
        """Keep the first ``rank`` directions."""
        self.fixed_table = self.fixed_table[:, :rank].contiguous()
        self.strength = self.strength[:rank]

    def checked(self, coords: Any) -> Tensor:
        """The user's ``coords`` as ``(points, dim)``, if the shapes reach there."""
        if self.grid.coords is None:
            raise InputError(
                "This model has shapes at its sensors only. Fit it with coords= to evaluate it "
                "at other points."
            )
        coords = as_coords(coords)
        check_inside(coords, self.grid.coords)
        return coords

    def at(self, coords: Any) -> Basis:
        """The same functions on other points, where they need not be orthonormal."""
        coords = self.checked(coords)
        before, _, after = layout = self.grid.layout(self.frame)
        scale = self.scale.reshape(layout)[:, :1].expand(before, len(coords), after).flatten()
        mean, table = self._evaluate(coords)
        frame = self.grid.reshaped(self.frame, len(coords))
        grid = Grid.plain(frame, self.grid.axes[:1] or (0,))
        return Basis(frame, grid, mean.to(scale), scale, scale**0, table.to(scale), self.strength)

    def _evaluate(self, coords: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and Φ at ``coords``."""
        assert self.grid.coords is not None
        mean = interpolate(self.mean[:, None], self.frame, self.grid, coords, self.scale)
        table = interpolate(self.table * self.strength, self.frame, self.grid, coords)
        return mean[:, 0], table / self.strength.cpu()


class NetworkBasis(Basis):
    """The reference form's basis: Φ is a coordinate MLP, each shape normalised under W."""

    def __init__(self, frames: Tensor, grid: Grid, rank: int) -> None:
        if grid.coords is None:
            raise InputError("form='reference' learns shapes as functions of place. Pass coords=.")
        frame = tuple(frames.shape[1:])
        before, _, after = layout = grid.layout(frame)
        size = frames.double().reshape(-1, *layout).square().nanmean((0, 2), keepdim=True).sqrt()
        scale = size[0].where(size[0] > 0, 1.0).expand(layout).flatten()
        mean, empty = frames.new_zeros(len(scale)), frames.new_zeros(0)
        super().__init__(
            frame, grid, mean, scale, grid.entry_weights(frame), empty, torch.ones(rank)
        )
        self.trunk = NetworkTrunk(grid.coords, before * after * rank).to(frames.dtype)

    @property
    def table(self) -> Tensor:
        raw = self._raw(self.grid.coords)
        return raw / self._norms(raw)

    def _evaluate(self, coords: Tensor) -> tuple[Tensor, Tensor]:
        table = self._raw(coords) / self._norms(self._raw(self.grid.coords))
        return torch.zeros_like(table[:, 0]), table

    def _raw(self, coords: Tensor | None) -> Tensor:
        before, rank = self.grid.layout(self.frame)[0], len(self.strength)
        return rearrange(self.trunk(coords), "n (b a r) -> (b n a) r", b=before, r=rank)

    def _norms(self, raw: Tensor) -> Tensor:
        return (self.weights @ raw.square()).sqrt()


def interpolate(
    columns: Tensor, frame: tuple[int, ...], grid: Grid, coords: Tensor, scale: Tensor | None = None
) -> Tensor:
    """Carry flattened frames ``(entries, any)`` to other points, given each entry's ``scale``."""
    assert grid.coords is not None
    before, points, after = grid.layout(frame)
    size = (
        torch.ones(1, 1, 1, 1) if scale is None else scale.reshape(before, points, after, 1)[:, :1]
    )
    values = columns.reshape(before, points, after, -1).cpu() / size.cpu()
    moved = SplineTrunk(grid.coords, rearrange(values, "b n a r -> n (b a r)"))(coords)
    moved = rearrange(moved, "n (b a r) -> b n a r", b=before, a=after)
    return (moved * size.cpu()).flatten(0, 2)
