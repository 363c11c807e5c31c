"""Put the modes inside a host, at a module that the user names."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from modegraft.adapter import Adapter
from modegraft.building.hosted import check_workable, with_signature
from modegraft.building.linear import assembled, fixed_shapes
from modegraft.building.state import MAX_VALUES, State
from modegraft.data.grid import Grid
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.direct import fit_state
from modegraft.model import ModalModel
from modegraft.motion.site import SiteLoop, through_site
from modegraft.taps import evaluating


def with_site(
    state: State, adapter: Adapter, site: str, count: int | None, earlier: ModalModel | None = None
) -> ModalModel:
    """Modes of the latent at ``site``, which is encoded anew at every step.

    If the host has been trained in an ``earlier`` such model, it keeps its units and its part.
    """
    found, basis, root = state.found, state.found.basis, adapter.options.root
    check_workable(found)
    link, module = HostLink(adapter, basis, len(basis.strength)), _submodule(root, site)
    if not link.gives_frames:
        raise InputError(f"With site=, {type(root).__name__} must return a frame for a frame.")
    now, later = (frames[:32] for frames in state.pairs.frames.unbind(1))

    run = partial(link.run, basis, step=found.data.step)

    def latents(frames: Tensor) -> Tensor:
        return through_site(module, before, partial(run, frames), lambda z: z)[1][0].cpu()

    with evaluating(root):
        own = link.predict(basis, now, found.data.step)
        stays, moves, still = (
            float((a - b).norm()) for a, b in ((own, now), (own, later), (now, later))
        )
        leads = moves < min(stays, 0.9 * still)
        link.fluent.fill_(leads or stays < 0.5 * float(now.norm()))
        if earlier is not None and earlier.link is not None:
            leads, link.fluent = False, earlier.link.fluent.cpu()
        before = _reads_input(module, site, partial(run, now), now)
        sample = latents(now)
        decoded = module(link.for_host(sample)).cpu() if before else sample
        last = before and decoded.shape[1:] == basis.frame
        decoded = basis.standardize(decoded) if last and link.fluent else decoded.flatten(1)
        last = last and torch.allclose(decoded.double(), run(now).double(), atol=1e-4)
        data, most = state.thinned, max(MAX_VALUES // sample[0].numel(), 64)
        stride = -(-data.frames // most)
        data = data.part([(i, slice(most)) for i in range(0, len(data.times), stride)])
        values = [torch.cat([latents(some) for some in x.split(32)]) for x in data.values]

    mean, spread = found.data.input_units
    encoded = replace(data, values=values, inputs=[mean + spread * f for f in data.inputs])
    inner = fit_state(encoded, Grid.plain(encoded.frame, range(len(encoded.frame))), count)
    coefficients = basis.project(torch.cat([x.roll(-leads, 0)[:-1] for x in data.values]))
    known = torch.cat([x[:-1] for x in inner.series.rows.split([len(t) for t in data.times])])
    readout = torch.linalg.lstsq(known - known.mean(0), coefficients, driver="gelsd").solution
    bottleneck = fixed_shapes(inner)
    # A host that takes the step itself passes no gradient to the poles in a single call.
    bottleneck.poles.requires_grad_(not leads)
    if not link.fluent:
        # The poles of an untrained latent are a first guess, and must be free to move.
        bottleneck.poles.pace.fill_(1)
    loop = SiteLoop(
        basis,
        bottleneck,
        state.radius,
        State(inner).fade,
        inner.basis,
        readout,
        site,
        before,
        last,
        leads,
    )
    model = assembled(found, bottleneck, loop, inner)
    model.link, model.lattice = link, state.lattice
    return with_signature(model, adapter)


def _submodule(root: nn.Module, site: str) -> nn.Module:
    modules = dict(root.named_modules(remove_duplicate=False))
    if not isinstance(site, str) or not site or site not in modules:
        raise InputError(
            f"site={site!r} is not a submodule of {type(root).__name__}. "
            f"Pass one of: {', '.join(map(repr, list(modules)[1:40]))}."
        )
    return modules[site]


def _reads_input(module: nn.Module, site: str, run: partial[Tensor], frames: Tensor) -> bool:
    """Whether the latent is the module's input, because its output is already a frame."""
    calls: list[tuple[object, object]] = []
    with module.register_forward_hook(lambda _, args, out: calls.append((args and args[0], out))):
        run()
    if len(calls) != 1:
        raise InputError(
            f"The module at site={site!r} runs {len(calls)} times in one call of the host. Name "
            "one that runs once, such as an encoder, a decoder or an operator's 'projection'."
        )
    given, output = calls[0]
    before = (
        isinstance(given, Tensor)
        and isinstance(output, Tensor)
        and output.numel() == frames.numel() != given.numel()
    )
    latent = given if before else output
    if (
        not isinstance(latent, Tensor)
        or not latent.is_floating_point()
        or len(latent) != len(frames)
    ):
        raise InputError(
            f"The module at site={site!r} has no real latent (batch, ...). Name one that has."
        )
    return before
