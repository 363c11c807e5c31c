"""Free decay, in closed form at any time, with or without a host as its encoder."""

from collections.abc import Iterator

import torch
from torch import Tensor

from modegraft.modal.amplitudes import to_complex
from modegraft.motion.base import Motion, Parts, Start, largest_inputs, norms

ENCODER_FRAMES = 8
REBUILD_WEIGHT = 1e-2


class FreeDecay(Motion):
    """The first frames give the amplitudes, which then follow their poles and known inputs."""

    def courses(self, parts: Parts, start: Start, most: int | None = None) -> Iterator[Tensor]:
        bottleneck, ticks, inputs = parts.bottleneck, start.ticks, start.inputs
        first, level = self.opening(parts, start)
        # A forced response depends on all earlier inputs, so its coefficients are made at once.
        forced = None if inputs is None else bottleneck.course(first, ticks, inputs)
        for begin in range(0, ticks.shape[1], size := most or ticks.shape[1]):
            run = slice(begin, begin + size)
            features = bottleneck.course(first, ticks[:, run]) if forced is None else forced[:, run]
            if level is not None:
                features = features + bottleneck.drift(level, start.opening[0], ticks[:, run])
            yield features

    def bound(self, parts: Parts, start: Start) -> Tensor:
        """No amplitude exceeds its first size plus what the largest inputs could build up."""
        basis, bottleneck = parts.basis, parts.bottleneck
        first, level = self.opening(parts, start)
        largest, gains = largest_inputs(parts, start), to_complex(bottleneck.gain_parts).abs()
        sizes = first.abs() + largest @ gains / -bottleneck.poles().real
        moving = sizes @ norms(basis, basis.shapes(bottleneck.mixing))
        direct = largest @ norms(basis, basis.shapes(bottleneck.feedthrough))
        static = norms(basis, basis.mean + basis.scale * basis.flat(bottleneck.offset))
        if level is not None:
            static = static + norms(basis, basis.scale * basis.flat(level)).amax(1)
        return static + moving + direct

    def opening(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor | None]:
        """The amplitudes at tick 0 and, if the drift needs it, what they miss of each frame."""
        bottleneck, (ticks, inputs) = parts.bottleneck, start.opening
        observed, overlap = start.observed(parts.basis)
        if parts.link is None:
            if bottleneck.encoder is not None:
                return bottleneck.amplitudes(observed, ticks, inputs, overlap)[:, 0], None
            first = bottleneck.encode(observed, ticks, inputs, overlap)
            return first, bottleneck.misfit(observed, first, ticks, inputs, overlap)
        whole = start.completed(parts)
        # The host reads backwards, so that it ends at the time of the amplitudes.
        guess = parts.link(parts.basis, parts.basis.flat(whole[:, :ENCODER_FRAMES].flip(1)))
        first = bottleneck.encode(observed, ticks, inputs, overlap, guess)
        if torch.is_grad_enabled():
            rebuilt = bottleneck.decode(first, None if inputs is None else inputs[:, 0])
            parts.keep(REBUILD_WEIGHT * (rebuilt - whole[:, 0]).square().sum(1).mean())
        return first, None
