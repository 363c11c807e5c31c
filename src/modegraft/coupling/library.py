"""The terms that a local law may have, and a sparse choice among them."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement, product

import torch
from torch import Tensor

from modegraft.coupling.terms import Factor, Operator, Term, identity

SLOW_WAVES = {1: 4, 2: 2, 3: 1}


def candidates(
    channels: int, inputs: int, space: Sequence[int], sources: Sequence[tuple[int, ...]]
) -> list[Term]:
    """Terms for channel 0, simplest first.

    They are derivatives up to the fourth, quadratic and cubic products, powers up to the fifth,
    transport by a potential's gradient, slowly varying coefficients, and waves with the numbers
    ``sources``.
    """
    axes, plain = len(space), identity(space)
    slopes, laplacian = list(_derivatives(axes, 1)), plain._replace(power=1)
    potentials = [slope._replace(power=-1) for slope in slopes] if axes > 1 else []

    def fields(*operators: Operator) -> list[Factor]:
        return [Factor("channel", c, op) for op in operators for c in range(channels)]

    known = [Factor("input", number, plain) for number in range(inputs)]
    slow = [k for k in product(range(-4, 5), repeat=axes) if sum(map(abs, k)) <= SLOW_WAVES[axes]]
    linear = [plain, *slopes, laplacian, plain._replace(power=2), *potentials]
    linear += [*_derivatives(axes, 2), *_derivatives(axes, 3), *_derivatives(axes, 4)]
    around = [plain, *slopes, laplacian]
    # Removing the divergence from a flow's self-transport takes these.
    pressure = [op._replace(power=-1) for op in _derivatives(axes, 3) if channels >= axes > 1]
    groups = [
        (linear, product(fields(plain))),
        ([plain], [(), *product(known + _waves(sources)), *product(known, _waves(sources))]),
        (around + pressure, combinations_with_replacement(fields(plain), 2)),
        ([plain], product(fields(plain), fields(*slopes, laplacian) + known)),
        ([plain], combinations_with_replacement(fields(*slopes), 2)),
        ([plain], product(fields(*potentials), fields(*slopes))),
        (slopes, product(fields(plain), fields(*potentials))),
        (around, combinations_with_replacement(fields(plain), 3)),
        ([plain], [(field,) * power for power in (4, 5) for field in fields(plain)]),
        ([plain], product(_waves(slow), fields(*around))),
        (slopes, product(_waves(slow), fields(plain))),
    ]
    return [Term(0, op, row) for operators, rows in groups for row in rows for op in operators]


def chosen(gram: Tensor, right: Tensor, kept: list[int], least: float, most: int) -> list[int]:
    """``kept`` and up to ``most`` more columns, each of which explains more than ``least``.

    Args:
        gram: Of the columns.
        right: Their products with what is to be explained.
    """
    gram, right, size, found = gram.clone(), right.clone(), gram.diagonal().clone(), []
    # Of two terms that fit about as well, the earlier is the simpler.
    favour = torch.linspace(1, 0.97, len(right))
    for count in range(len(kept) + most):
        gains = (right.square() / gram.diagonal()).where(gram.diagonal() > 1e-9 * size, 0)
        index = kept[count] if count < len(kept) else int((gains * favour).argmax())
        if count >= len(kept) and gains[index] <= least:
            break
        found.append(index)
        share = gram[index] / gram[index, index].clamp(min=1e-12 * size[index] + 1e-300)
        gram, right = gram - share.outer(gram[index]), right - share * right[index]
    return found


def _derivatives(axes: int, order: int) -> Iterator[Operator]:
    for picked in combinations_with_replacement(range(axes), order):
        yield Operator(tuple(map(picked.count, range(axes))))


def _waves(numbers: Sequence[tuple[int, ...]]) -> list[Factor]:
    """A cosine and a sine for each wave, which its opposite would repeat."""
    distinct = {max(k, tuple(-n for n in k)) for k in numbers if any(k)}
    ordered = sorted(distinct, key=lambda k: (sum(map(abs, k)), k))
    return [Factor(kind, 0, Operator(k)) for k in ordered for kind in ("cos", "sin")]
