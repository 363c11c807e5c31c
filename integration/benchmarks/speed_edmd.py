"""The time of an EDMD refresh, beside a refit with deeptime and with kooplearn."""

from statistics import median

import torch
from deeptime.basis import Identity, Monomials
from deeptime.decomposition import EDMD
from kooplearn.linear_model import Ridge
from timing import in_turns, row

from modegraft.observability.koopman import Modes
from modegraft.observability.replay import CAPACITY, ReplayBuffer
from modegraft.observability.sampling import PAIRS_PER_FEED


def refresh_rows(dim, dictionary):
    """New pairs arrive, and the modes of the latest ``CAPACITY`` are found."""
    turn = torch.linalg.qr(torch.randn(dim, dim)).Q.double()
    states = [torch.randn(dim).double()]
    for _ in range(CAPACITY):
        states.append(0.95 * states[-1] @ turn + 0.3 * torch.randn(dim))
    series, buffer = torch.stack(states), ReplayBuffer()
    series -= series.mean(0)  # The peers' linear features hold no constant.
    chunks = list(
        torch.cat([torch.ones(CAPACITY, 1), series[:-1], series[1:]], 1).split(PAIRS_PER_FEED)
    )
    for chunk in chunks:
        buffer.add(chunk)
    series, basis = series.numpy(), Monomials(3, dim) if dictionary == "polynomial" else Identity()

    def ours():
        chunks.append(chunks.pop(0))
        buffer.add(chunks[-1])
        return Modes.refresh(dictionary, buffer).spectrum.eigenvalues

    def deeptime():
        return EDMD(basis).fit((series[:-1], series[1:])).fetch_model().eigenvalues

    def kooplearn():
        features = basis(series)
        ridge = Ridge(n_components=features.shape[1], reduced_rank=False, eigen_solver="dense")
        return ridge.fit(features).eig()

    if (miss := abs(ours()[0].item() - deeptime()).min()) > 1e-3:
        raise AssertionError(f"the leading eigenvalue is {miss:.2g} from deeptime's")
    own, *peers = map(median, in_turns([ours, deeptime, kooplearn], 15))
    size = f"{CAPACITY:,} pairs, {dim} dimensions, {dictionary}"
    for peer, theirs in zip(["deeptime", "kooplearn"], peers, strict=True):
        yield row("EDMD refresh", size, f"refitting with {peer}", own, theirs, "2x faster")


def rows():
    for case in (4, "polynomial"), (8, "polynomial"), (16, "linear"), (128, "linear"):
        yield from refresh_rows(*case)
