"""The Riemannian divergence, from `metric` alone."""

from typing import Any

import torch
from torch import Tensor

from .._modes import exact_arithmetic, uncompiled, wants_gradient, with_float64
from ..manifolds.base import Manifold
from ..manifolds.chain import sized
from ..manifolds.shapes import batch_shape, flatten, per_row
from .field import Field, evaluate, on_device
from .masked import unpadded


def divergence(
    manifold: Manifold,
    field: Field,
    x: Tensor,
    t: Tensor | float,
    *,
    probes: int | None = None,
    generator: torch.Generator | None = None,
    differentiable: bool | None = None,
    mask: Any = None,
) -> Tensor:
    """div v = Σ_i [g(D_{e_i} v, e_i) + ½ (D_v g)(e_i, e_i)] at x, of shape (...).

    The e_i are an orthonormal basis, and D is the derivative in the stored coordinates. With
    `probes`, the mean over that many Rademacher tangents replaces the sum (Hutchinson, 1989).
    Elements outside the `mask`, (..., L), add nothing.
    """
    batch, home = batch_shape(manifold, x), x.device
    with exact_arithmetic(x.device, wants_gradient(differentiable, x)):
        field, x, _ = unpadded(manifold, on_device(field, home), x.to(with_float64(home)), mask)
        manifold = sized(manifold, x)
        signs = None if probes is None else rademacher(manifold, x, probes, generator)
        t = per_row(manifold, t, x).expand(batch).clone()
        return velocity_and_divergence(manifold, field, x, t, signs)[1].to(home)


def rademacher(
    manifold: Manifold, x: Tensor, probes: int, generator: torch.Generator | None
) -> Tensor:
    """Random signs, of shape (..., probes, dim)."""
    if probes < 1:
        raise ValueError(f"probes must be a positive integer, but it is {probes}.")
    shape = (*batch_shape(manifold, x), probes, manifold.dim)
    device = x.device if generator is None else generator.device
    return 2 * torch.randint(2, shape, generator=generator, device=device).to(x) - 1


def velocity_and_divergence(
    manifold: Manifold, field: Field, x: Tensor, t: Tensor, signs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The field and its divergence: exact, or estimated with `rademacher` signs."""
    differentiable = torch.is_grad_enabled()
    if signs is None:
        frame = manifold.tangent_basis(x)
    else:
        frame = torch.stack([manifold.from_coordinates(x, row) for row in signs.unbind(-2)])

    def variable(like: Tensor) -> Tensor:
        """A copy of its own, so that a derivative in it is a partial one."""
        return like.clone() if differentiable and like.requires_grad else _leaf(like)

    def gradient(output: Tensor, wrt: Tensor, seed: Tensor | None = None) -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(wrt)
        return torch.autograd.grad(
            output,
            wrt,
            seed,
            retain_graph=True,
            create_graph=differentiable,
            materialize_grads=True,
        )[0]

    def terms() -> tuple[Tensor, Tensor]:
        point, other = variable(x), variable(frame)
        v = evaluate(manifold, field, point, t)
        covectors = gradient(manifold.metric(x.clone(), frame.clone(), other).sum(), other)
        derivatives = torch.stack([gradient(v, point, covector) for covector in covectors])
        parts = (derivatives * frame).sum(0)
        if not manifold.has_constant_metric:
            point, axes = variable(x), frame.clone()
            parts = parts + gradient(manifold.metric(point, axes, axes).sum(), point) * v / 2
        return v, parts

    with torch.enable_grad():
        v, parts = uncompiled(terms)
    total = flatten(manifold, parts).sum(-1) / (1 if signs is None else len(frame))
    return (v, total) if differentiable else (v.detach(), total.detach())


def _leaf(like: Tensor) -> Tensor:
    return like.detach().clone().requires_grad_()
