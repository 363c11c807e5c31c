"""A model as plain JSON and named tensors, and the way back."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from modegraft.adapter import AdapterOptions
from modegraft.building.hosted import with_signature
from modegraft.coupling.field import FieldLaw, Periodic
from modegraft.coupling.local import Law
from modegraft.coupling.terms import Factor, Operator, Term
from modegraft.data.grid import Grid
from modegraft.data.labels import Labels
from modegraft.data.lattice import Lattice, Mirror
from modegraft.errors import InputError
from modegraft.hosting import HostLink
from modegraft.modal.assessment import Assessment
from modegraft.modal.basis import Basis, NetworkBasis
from modegraft.modal.bottleneck import ModalBottleneck
from modegraft.modal.encoder import LearnedEncoder
from modegraft.model import ModalModel
from modegraft.motion.amplitudes import AmplitudeLoop, HiddenLoop, Polynomial
from modegraft.motion.field import FieldLoop
from modegraft.motion.loop import ClosedLoop
from modegraft.motion.site import SiteLoop
from modegraft.record import Record
from modegraft.registry import registry
from modegraft.taps import evaluating
from modegraft.verdict import Verdict

type Layout = dict[str, Any]
type Tensors = dict[str, Tensor]

LOOPS = {AmplitudeLoop: "amplitudes", HiddenLoop: "hidden", FieldLoop: "field", SiteLoop: "site"}


def described(model: ModalModel) -> tuple[Layout, Tensors]:
    """The state dict, less an unused host's part, and what else is needed to rebuild the model."""
    grid, encoder, adapter = model.basis.grid, model.bottleneck.encoder, model.adapter
    tensors = {
        k: x for k, x in model.state_dict().items() if model.link or not k.startswith("host.")
    }
    if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise InputError(
            f"The host's state has {others[0]}, which is no tensor, so it cannot be saved."
        )
    extras = {
        "weights": grid.weights,
        "coords": grid.coords,
        "errors": model.assessment.errors,
        "host_coords": adapter.options.coords if adapter else None,
        "host_answer": _answer(model) if model.link else None,
    }
    layout = {
        "step": model.step,
        "frame": model.basis.frame,
        "axes": grid.axes,
        "notes": model.assessment.notes,
        "labels": asdict(model.labels),
        "lattice": model.lattice and asdict(model.lattice),
        "choice": model.choice,
        "held_out": model.verdict.columns(),
        "encoder_frames": encoder and encoder.frames,
        "loop": model.loop and _loop_layout(model.loop),
        "host": adapter
        and {
            "name": type(model.host).__name__,
            "time": adapter.options.time,
            "processor": adapter.options.processor is not None,
        },
        "frozen": [name for name, x in model.named_parameters() if not x.requires_grad],
    }
    return layout, tensors | {f"extra.{k}": x for k, x in extras.items() if x is not None}


def rebuilt(layout: Layout, tensors: Tensors, host: nn.Module | None, processor: Any) -> ModalModel:
    """The inverse of ``described``."""
    extras, frame = _under("extra.", tensors), tuple(layout["frame"])
    state = {name: x for name, x in tensors.items() if not name.startswith(("extra.", "host."))}
    grid = Grid(tuple(layout["axes"]), extras["weights"], extras.get("coords"))
    features, channels = state["bottleneck.feedthrough"].shape
    count, encoder = len(layout["notes"]), None
    if math.prod(frame) != len(state["basis.mean"]) or count != len(state["energy"]):
        raise ValueError("its layout does not match its tensors")
    if layout["encoder_frames"]:
        encoder = LearnedEncoder(features, count, frames=layout["encoder_frames"])
        basis: Basis = NetworkBasis(state["basis.mean"].reshape(1, *frame), grid, features)
    else:
        basis = _basis(frame, grid, _under("basis.", state))
    bottleneck = ModalBottleneck(
        features, count, inputs=channels, step=layout["step"], encoder=encoder
    )
    model = ModalModel(basis, bottleneck, Assessment(extras["errors"], layout["notes"]))
    model.labels, model.verdict = (
        Labels(**layout["labels"]),
        Verdict(layout["choice"], layout["held_out"]),
    )
    model.lattice = layout["lattice"] and Lattice(**_tuples(layout["lattice"]))
    model.loop = layout["loop"] and _loop(model, layout["loop"], _under("loop.", state))
    if record := _under("record.", state):
        model.record = Record(**record, step=model.step)

    adapter, uses_host = None, "link.gain" in state
    _check_host(layout["host"], uses_host, host, processor)
    if host is not None:
        given = layout["host"]["time"], processor, extras.get("host_coords"), frame
        adapter = registry().adapter(AdapterOptions(host, None, None, *given))
        model.link = HostLink(adapter, basis, len(state["link.gain"])) if uses_host else None
    model.load_state_dict(state)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in layout["frozen"])
    if adapter is not None:
        model = with_signature(model, adapter)
    if uses_host:
        _restore_host(model, _under("host.", tensors), extras["host_answer"])
    return model


def _loop_layout(loop: ClosedLoop) -> Layout:
    layout: Layout = {"kind": LOOPS[type(loop)]}
    if isinstance(loop, SiteLoop):
        layout["site"] = loop.site, loop.before, loop.last, loop.leads
        layout["latent"] = loop.latent.frame
    elif isinstance(loop, FieldLoop) and (coupling := loop.coupling):
        terms, coefficients, *stepping = coupling.law
        layout["law"] = terms, coefficients.tolist(), *stepping
        layout["mirrors"] = coupling.periodic.mirrors
    return layout


def _loop(model: ModalModel, layout: Layout, state: Tensors) -> ClosedLoop:
    """A loop of the right shape. Its numbers are set with the rest of the state."""
    basis, bottleneck, own = model.basis, model.bottleneck, _under("coupling.", state)
    if layout["kind"] == "site":
        frame = tuple(layout["latent"])
        latent = _basis(frame, Grid.plain(frame, range(len(frame))), _under("latent.", state))
        return SiteLoop(basis, bottleneck, 1, 0, latent, state["readout"], *layout["site"])
    if "law" in layout:
        assert model.lattice is not None
        mirrors = [m and Mirror(m[0], m[1], tuple(m[2])) for m in layout["mirrors"]]
        periodic = Periodic(model.lattice, mirrors, **_under("periodic.", own))
        law = FieldLaw(periodic, _law(*layout["law"]), own["quiet"], own["noise"], own["clarity"])
        return FieldLoop(basis, bottleneck, 1, 0, law)
    if layout["kind"] == "field":
        return FieldLoop(basis, bottleneck, 1, 0)
    if layout["kind"] == "hidden":
        return HiddenLoop(bottleneck, 1, Polynomial(**own), state["readout"], state["precision"])
    return AmplitudeLoop(bottleneck, 1, Polynomial(**own))


def _law(terms: list[Any], coefficients: list[float], substeps: int, band: float) -> Law:
    def operator(orders: list[int], power: int) -> Operator:
        return Operator(tuple(orders), power)

    read = tuple(
        Term(channel, operator(*outer), tuple(Factor(k, n, operator(*op)) for k, n, op in factors))
        for channel, outer, factors in terms
    )
    return Law(read, torch.tensor(coefficients, dtype=torch.float64), substeps, band)


def _basis(frame: tuple[int, ...], grid: Grid, state: Tensors) -> Basis:
    names = "mean", "scale", "weights", "fixed_table", "strength"
    return Basis(frame, grid, *(state[name].clone() for name in names))


def _check_host(saved: Layout | None, used: bool, host: object, processor: object) -> None:
    if saved is None:
        if host is not None or processor is not None:
            raise InputError("This model was fitted without a host. Load it without one.")
    elif host is None:
        if used:
            raise InputError(
                f"This model uses a {saved['name']}, and a file holds its weights but no code. "
                "Build one as before, and pass it as host=."
            )
    elif saved["processor"] != (processor is not None):
        had = "with" if saved["processor"] else "without"
        raise InputError(f"This model was fitted {had} processor=. Load it in the same way.")


def _restore_host(model: ModalModel, weights: Tensors, answer: Tensor) -> None:
    """Give the host its weights, unless it is not the same kind of model."""
    assert model.host is not None
    name = type(model.host).__name__
    earlier = {k: x.clone() for k, x in _under("host.", model.state_dict()).items()}
    shapes = [{key: x.shape for key, x in state.items()} for state in (earlier, weights)]
    if differing := sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()}):
        raise InputError(
            f"This {name} differs from the saved one in {differing[0]}. Build it as before."
        )
    model.host.load_state_dict(weights)
    if (_answer(model) - answer).norm() > 1e-2 * answer.norm():
        model.host.load_state_dict(earlier)
        raise InputError(
            f"With the saved weights, this {name} gives another output than the saved one did. "
            "Build it, and any processor, with the same settings as before."
        )


def _answer(model: ModalModel) -> Tensor:
    """What the host makes of one typical frame."""
    link, basis = model.link, model.basis
    assert link is not None
    frame = basis.flat(basis.strength.expand(2, -1))
    with evaluating(model):
        return link.run(basis, frame, model.step)[0].cpu().double()


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {k.removeprefix(prefix): x for k, x in tensors.items() if k.startswith(prefix)}


def _tuples(fields: Layout) -> Layout:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
