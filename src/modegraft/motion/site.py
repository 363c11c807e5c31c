"""Modes inside a host's own latent, with the host's layers as encoder and decoder."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from modegraft.modal.basis import Basis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.motion.base import Parts, Start, leaning
from modegraft.motion.field import FrameLoop
from modegraft.motion.loop import Step


def through_site(
    module: nn.Module, before: bool, run: Callable[[], Tensor], change: Callable[[Tensor], Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """What ``run`` gives with each latent put through ``change``, and the changed latents.

    The latent is the input of ``module`` if ``before``, and else its output.
    """
    seen: list[Tensor] = []

    def changed(latent: Tensor) -> Tensor:
        seen.append(change(latent))
        # The next layer may work in place.
        return seen[-1].clone()

    if before:
        hook = module.register_forward_pre_hook(lambda _, args: (changed(args[0]), *args[1:]))
    else:
        hook = module.register_forward_hook(lambda _, args, output: changed(output))
    with hook:
        return run(), seen


class SiteLoop(FrameLoop):
    """The state is a frame and the latent that it was decoded from.

    The latent follows the poles, and every ``interval`` steps it is encoded anew from the frame.

    Args:
        basis: The frames' basis.
        bottleneck: On the coefficients of ``latent``.
        radius: Of the ball for frames.
        fade: For what ``latent`` leaves out.
        latent: The latents' basis.
        readout: ``(latent rank, rank)``, the frame's coefficients as linear in the latent's.
        site: The dotted name of the module in the host.
        before: Whether the latent is its input, not its output.
        last: Whether that module alone decodes.
        leads: Whether the host's encoder itself takes a step.
    """

    readout: Tensor
    interval: Tensor

    def __init__(
        self,
        basis: Basis,
        bottleneck: ModalBottleneck,
        radius: float,
        fade: float,
        latent: Basis,
        readout: Tensor,
        site: str,
        before: bool,
        last: bool,
        leads: bool,
    ) -> None:
        super().__init__(basis, bottleneck, radius, fade)
        self.latent, self.site, self.before, self.last, self.leads = (
            latent,
            site,
            before,
            last,
            leads,
        )
        self.register_buffer("readout", readout)
        self.register_buffer("interval", torch.tensor(1))

    def begin(self, parts: Parts, start: Start) -> tuple[Tensor, Tensor]:
        frames = self.frames(parts, start)
        return frames[:, :-1], pad(frames[:, -1], (0, len(self.latent.mean)))

    def completed(self, parts: Parts, start: Start) -> Tensor:
        observed, overlap = start.observed(parts.basis)
        return (
            observed if overlap is None else leaning(parts.basis, observed, overlap, observed * 0)
        )

    def steps(self, parts: Parts) -> tuple[Step, Step]:
        basis, link, latent = parts.basis, parts.link, self.latent
        assert link is not None
        module, entries = link.adapter.options.root.get_submodule(self.site), len(basis.mean)
        linear, interval, fluent = (
            self.linear(parts.bottleneck),
            int(self.interval),
            bool(link.fluent),
        )

        run = partial(link.predict, step=parts.bottleneck.step) if fluent else link.respond

        def forced(state: Tensor, held: Tensor, index: int) -> Tensor:
            frame, earlier = state[:, :entries], state[:, entries:].reshape(-1, *latent.frame)
            fresh = index % interval == 0

            def advanced(own: Tensor) -> Tensor:
                if fresh and self.leads:
                    return own
                standard = latent.standardize(own if fresh else earlier)
                now = latent.project(standard)
                moved = (
                    latent.flat(linear(now, held, index) - self.fade * now) + self.fade * standard
                )
                return (latent.mean + latent.scale * moved).reshape(-1, *latent.frame).to(own.dtype)

            if self.last and not fresh:
                seen = [advanced(link.for_host(earlier))]
                output = module(seen[0].clone())
                output = basis.standardize(output) if fluent else output.flatten(1)
            else:
                output, seen = through_site(
                    module, self.before, partial(run, basis, frame), advanced
                )
            return torch.cat([output.double(), seen[0].flatten(1).double()], dim=1)

        return lambda state, held, index: state, forced

    def strain(self, parts: Parts, state: Tensor) -> Tensor:
        """Unless decoding undoes encoding, the host could take the step in the poles' place."""
        if self.leads or parts.link is None or not torch.is_grad_enabled():
            return super().strain(parts, state)
        frame = state[:, : len(self.roots)]
        return (
            self.size(parts.link.run(parts.basis, frame, parts.bottleneck.step) - frame)
            .square()
            .mean()
        )

    def features(self, parts: Parts, states: Tensor, inputs: Tensor) -> Tensor:
        return states[..., : len(parts.basis.mean)]

    def shown(self, mixing: Tensor) -> Tensor:
        return self.readout.T.to(mixing.dtype) @ mixing

    def partway(self, parts: Parts, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        return before.lerp(after, share[..., None])
