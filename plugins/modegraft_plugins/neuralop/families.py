"""Where the operators that are not laid out like an FNO keep their frames and latents."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from modegraft import InputError, Tap
from modegraft_plugins.neuralop.points import same_points
from modegraft_plugins.neuralop.watching import Call, OperatorAdapter


class Codano(OperatorAdapter):
    """Its variables share their weights, so each is one more set of points of the latent."""

    projects_frames = False

    @property
    def projection(self) -> nn.Module:
        if self.host.projection is None:
            raise InputError(
                "This CODANO has projection_channels=None, so its output is its latent. Attach "
                "to the module that takes it further, with site=."
            )
        return self.host.projection

    def latent(self, call: Call, fields: list[Tensor]) -> Tensor:
        # The variables go last, since time="axis" names the first axis after the channels.
        return rearrange(fields[-1], "(b v) h ... -> b h ... v", b=len(call.frame))

    def projected(self, latent: Tensor) -> Tensor:
        return rearrange(latent, "b h ... v -> (b v) h ...")


class Uqno(OperatorAdapter):
    """The latent is that of the residual model, which is the part that trains."""

    projects_frames = False

    @property
    def projection(self) -> nn.Module:
        if not isinstance(getattr(self.host.residual_model, "projection", None), nn.Module):
            raise InputError(
                f"This UQNO's residual_model is a {type(self.host.residual_model).__name__}, "
                "which has no projection. Name the module that holds its latent with site=."
            )
        return self.host.residual_model.projection

    def frames(self, call: Call, output: Any) -> Tensor | None:
        return output[0]

    @torch.no_grad()
    def transition(self, tap: Tap, step: list[Call], state: Tensor) -> Tensor:
        """The latent at the base model's forecast, which does not depend on ``state``."""
        return super().transition(tap, step, state)


class Gino(OperatorAdapter):
    """The latent is on the output's points. Frames are ``(batch, points, channels)``."""

    times = ("calls",)
    place = (3, "x")
    projections = 256
    projects_frames = False

    def latent(self, call: Call, fields: list[Tensor]) -> Tensor:
        queries = call.argument(2, "output_queries") if call.module is self.host else None
        return torch.cat(fields[-len(queries) :], 2) if isinstance(queries, dict) else fields[-1]

    def frames(self, call: Call, output: Any) -> Tensor | None:
        given, asked = call.argument(0, "input_geom"), call.argument(2, "output_queries")
        return output if isinstance(asked, Tensor) and same_points(given, asked) else None


class Fnogno(OperatorAdapter):
    """The latent is on the output's points. Frames are ``([batch,] *grid, channels)``."""

    times = ("calls",)
    place = (2, "f")
    projects_frames = False

    def frames(self, call: Call, output: Any) -> Tensor | None:
        if not same_points(call.argument(0, "in_p"), call.argument(1, "out_p")):
            return None
        return output.reshape(*call.frame.shape[:-1], -1)
