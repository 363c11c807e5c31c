import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modegraft import InputError, edmd


def full(spectrum):
    """Every eigenvalue, conjugates included."""
    return torch.cat(
        [spectrum.eigenvalues, spectrum.eigenvalues[spectrum.eigenvalues.imag > 0].conj()]
    )


def distance(found, expected):
    """How far the worst of the expected eigenvalues is from one that was found."""
    return (torch.as_tensor(expected)[:, None] - found).abs().amin(1).max()


def harmonics(angle, count):
    phases = angle[:, None] * torch.arange(1, count + 1)
    return torch.cat([phases.cos(), phases.sin()], dim=1)


@given(st.integers(1, 8), st.integers(0, 1000), st.floats(-6, 6))
def test_a_linear_system_is_recovered_in_any_units(dim, seed, exponent):
    generator = torch.Generator().manual_seed(seed)
    step = torch.randn(dim, dim, generator=generator).double() / dim**0.5
    x = torch.randn(100, dim, generator=generator).double()
    units = 10 ** (exponent * torch.linspace(0, 1, dim).double())
    spectrum = edmd(x * units, (x @ step + 3) * units)
    assert len(full(spectrum)) == dim
    assert distance(full(spectrum), torch.linalg.eigvals(step)) < 1e-8
    assert spectrum.residuals.max() < 1e-7


def test_a_rotation_has_its_harmonics_and_no_constant():
    angle = math.tau * torch.rand(300).double()
    now, later = (
        torch.nn.functional.pad(harmonics(a, 3), (1, 0), value=1) for a in (angle, angle + 0.7)
    )
    spectrum = edmd(now, later)
    assert len(spectrum.eigenvalues) == 3
    assert distance(spectrum.eigenvalues, np.exp(0.7j * np.arange(1, 4))) < 1e-10


def test_a_blaschke_map_has_the_powers_of_its_multiplier():
    # B(z) = z (z - a) / (1 - conj(a) z) expands the circle, and its spectrum is B'(0)ⁿ = (-a)ⁿ.
    a, angle = 0.3 + 0.4j, math.tau * torch.arange(2048).double() / 2048
    z = torch.exp(1j * angle)
    image = (z * (z - a) / (1 - a.conjugate() * z)).angle()
    spectrum = edmd(harmonics(angle, 10), harmonics(image, 10))
    expected = torch.tensor([(-a) ** n for n in range(1, 5)], dtype=torch.cdouble)
    assert distance(full(spectrum)[full(spectrum).abs() > 0.06], expected) < 1e-8
    assert (spectrum.eigenvalues.abs() > 0.06).sum() == 4


def test_it_agrees_with_deeptime_on_the_same_features():
    deeptime = pytest.importorskip("deeptime", reason="deeptime is not installed")
    x = torch.randn(500, 2).double()
    y = torch.stack([0.9 * x[:, 0] - 0.3 * x[:, 1].sin(), 0.4 * x[:, 0] + 0.7 * x[:, 1]], dim=1)
    data = x.numpy(), (y + 0.1 * torch.randn_like(y)).numpy()
    basis = deeptime.basis.Monomials(p=3, d=2)
    theirs = deeptime.decomposition.EDMD(basis).fit(data).fetch_model().eigenvalues
    ours = torch.cat([full(edmd(*map(basis, data))), torch.ones(1)])
    assert len(ours) == len(theirs)
    assert distance(ours, theirs) < 1e-9


def test_residuals_tell_a_mode_from_noise_and_match_resdmd():
    x = torch.randn(4000, 2).double()
    y = torch.stack([0.9 * x[:, 0], torch.randn(4000)], dim=1)
    spectrum = edmd(x, y)
    assert spectrum.residuals.tolist() == pytest.approx([0, 1], abs=0.05)
    now, later = ((v - v.mean(0)).cdouble() @ spectrum.functions for v in (x, y))
    direct = (later - spectrum.eigenvalues * now).norm(dim=0) / now.norm(dim=0)
    torch.testing.assert_close(spectrum.residuals, direct)


def test_repeated_features_and_more_features_than_pairs_lose_no_mode():
    x, mixing = torch.randn(10, 2).double(), torch.randn(2, 50).double()
    spectrum = edmd(x @ mixing, (x * torch.tensor([0.5, -0.25])) @ mixing)
    assert spectrum.eigenvalues.tolist() == pytest.approx([0.5, -0.25])


def test_channels_keep_a_pair_whole():
    x = torch.randn(50, 3).double()
    step = torch.tensor([[0.6, 0.6, 0], [-0.6, 0.6, 0], [0, 0, 0.5]]).double()
    spectrum = edmd(x, x @ step)
    assert spectrum.channels(1)[1].tolist() == [0, 0]
    assert spectrum.channels()[1].tolist() == [0, 0, 1]


def test_the_gradient_matches_a_finite_difference():
    x = torch.randn(12, 3).double().requires_grad_()
    step = torch.tensor([[0.6, 0.6, 0], [-0.6, 0.6, 0], [0, 0.2, -0.5]]).double()
    y = (x @ step + 0.1 * torch.randn(12, 3)).detach().requires_grad_()

    def figures(x, y):
        spectrum = edmd(x, y, differentiable=True)
        values = (x - spectrum.mean).cdouble() @ spectrum.functions
        return spectrum.eigenvalues.abs(), values.abs().square()

    assert torch.autograd.gradcheck(figures, (x, y), atol=1e-4)


def test_the_gradient_is_finite_for_repeated_eigenvalues():
    x = torch.randn(30, 4).double().requires_grad_()
    spectrum = edmd(x, 0.5 * x, differentiable=True)
    (spectrum.functions.abs().sum() + spectrum.eigenvalues.abs().sum()).backward()
    assert x.grad.abs().max() < 1e3


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (torch.ones(5, 2), torch.ones(5, 3), "shape"),
        (torch.ones(1, 2), torch.ones(1, 2), "at least 2"),
        (torch.ones(5, 2), torch.full((5, 2), math.nan), "NaN"),
    ],
)
def test_bad_pairs_are_refused(x, y, cause):
    with pytest.raises(InputError, match=cause):
        edmd(x, y)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(5, 2, dtype=torch.cfloat), "complex"),
        (np.ones((5, 2), complex), "complex"),
        ("a", "numbers"),
        (None, "shape"),
        (torch.ones(4, 100_000), "limit"),
    ],
)
def test_features_that_cannot_be_used_are_refused(x, cause):
    with pytest.raises(InputError, match=cause):
        edmd(x, x)


def test_a_reversed_array_is_read():
    x = np.random.default_rng(0).normal(size=(9, 1))[::-1]
    assert edmd(x, x / 2).eigenvalues.item() == pytest.approx(0.5)
