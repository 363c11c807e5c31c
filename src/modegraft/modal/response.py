"""The features of a long forced response on an even clock, without its amplitudes at every step."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from modegraft.modal.amplitudes import to_complex, to_real
from modegraft.modal.poles import growth, held_response, scan

CHUNK = 32


def forced_features(
    poles: Tensor, gains: Tensor, mixing: Tensor, first: Tensor, inputs: Tensor, gap: Tensor
) -> Tensor:
    """Re(mixing q) ``(batch, time, features)``, where dq/dt = poles q + gainsᵀ inputs.

    Within a chunk it is a product with the impulse response. Only the chunks' first states recur.

    Args:
        poles: Complex, ``(modes,)``.
        gains: Complex, ``(channels, modes)``.
        mixing: Complex, ``(features, modes)``.
        first: q at the first time, ``(batch, modes)``.
        inputs: ``(batch, time, channels)``.
        gap: 0-d, the ticks from each time to the next.
    """
    length, lags = inputs.shape[1], torch.arange(CHUNK + 1, device=inputs.device)
    chunks = rearrange(pad(inputs, (0, 0, 0, -length % CHUNK)), "b (n k) c -> b n (k c)", k=CHUNK)
    decays = growth(poles, gap * lags)
    kicks = decays[:-1, None] * gains * held_response(poles, gap)
    pushes = to_complex(chunks[:, :-1] @ to_real(kicks.flip(0).flatten(0, 1)))
    states = scan(decays[-1:], torch.cat([first[:, None], pushes], dim=1))
    impulse = pad((kicks @ mixing.T).real, (0, 0, 0, 0, 1, 0))
    within = rearrange(impulse[(lags[:-1] - lags[:-1, None]).relu()], "j k c f -> (j c) (k f)")
    carried = to_real((decays[:-1, None] * mixing).conj()).flatten(0, 1).T
    features = torch.cat([chunks, to_real(states)], dim=2) @ torch.cat([within, carried])
    return rearrange(features, "b n (k f) -> b (n k) f", k=CHUNK)[:, :length]
