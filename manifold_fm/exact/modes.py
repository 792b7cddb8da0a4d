"""The one decomposition behind every Gaussian flow: two covariances, diagonalised at once."""

import torch
from torch import Tensor

from .covariances import Covariance, span


class Modes:
    """Coordinates in which Σ0 and Σ1 are both diagonal, at O(d·k) a point.

    Each axis is divided by `scale`, which whitens the diagonal covariances. The roots of the
    others then lie in the k orthonormal columns of `frame`, where `mixing` diagonalises the pair.
    A point has k + d coordinates: k in the frame, and its remainder off the frame, on which the
    covariances are diagonal already. `multiplicity` is each one's share of the d dimensions.
    """

    def __init__(self, cov0: Covariance, cov1: Covariance, device: torch.device):
        diagonal = cov0.diagonal + cov1.diagonal
        covered = diagonal > 0
        scale = torch.where(covered, diagonal.sqrt(), 1)
        frame, inside = _frame(cov0, cov1, scale, covered)
        dim, rank = frame.shape
        roots = [
            torch.eye(rank, inside, dtype=frame.dtype)
            if cov.diagonal.any()
            else frame.mT @ (cov.root / scale[:, None])
            for cov in (cov0, cov1)
        ]
        mixing, unmixing, log_det, variances = _diagonalise(*roots)
        has_remainder = covered & (inside < covered.sum())
        remainder = torch.stack([cov0.diagonal, cov1.diagonal]) / scale.square() * has_remainder
        share = (1 - frame.square().sum(1)) * has_remainder

        self.dim, self.rank = dim, rank
        self.fills_space = rank - inside + int(covered.sum()) == dim
        self.log_det = float(log_det + scale.log().sum())
        self.scale, self.frame = scale.to(device), frame.to(device)
        self.mixing, self.unmixing = mixing.to(device), unmixing.to(device)
        self.variances0, self.variances1 = torch.cat([variances, remainder], 1).to(device)
        self.multiplicity = torch.cat([share.new_ones(rank), share]).to(device)
        self.varies = self.variances0 + self.variances1 > 0

    def encode(self, y: Tensor) -> Tensor:
        """Float64 vectors (..., d) as coordinates (..., k + d)."""
        inside, remainder = self.split(y / self.scale.to(y))
        return torch.cat([inside @ self.unmixing.to(y).mT, remainder], -1)

    def decode(self, coordinates: Tensor) -> Tensor:
        """The inverse of `encode`."""
        return self._join(coordinates, self.mixing.mT) * self.scale.to(coordinates)

    def decode_gradient(self, coordinates: Tensor) -> Tensor:
        """A gradient in the coordinates, as a gradient in the original axes."""
        return self._join(coordinates, self.unmixing) / self.scale.to(coordinates)

    def split(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The (..., k) components of z in the frame, and its (..., d) remainder."""
        frame = self.frame.to(z)
        inside = z @ frame
        return inside, z - inside @ frame.mT

    def _join(self, coordinates: Tensor, matrix: Tensor) -> Tensor:
        inside, remainder = coordinates.split([self.rank, self.dim], -1)
        return inside @ matrix.to(inside) @ self.frame.to(inside).mT + remainder


def _frame(
    cov0: Covariance, cov1: Covariance, scale: Tensor, covered: Tensor
) -> tuple[Tensor, int]:
    """Orthonormal columns that span both roots, and how many lie on the `covered` axes."""
    roots = (torch.cat([cov0.root, cov1.root], 1) / scale[:, None])[covered]
    is_wide = roots.shape[0] <= roots.shape[1]
    on = torch.eye(len(roots), dtype=roots.dtype) if is_wide else torch.linalg.qr(roots).Q
    inside = on.shape[1]
    off = span(
        torch.cat([cov0.directions, cov1.directions], 1)[~covered],
        max(cov0.eps, cov1.eps),
        at_least=max(cov0.root.shape[1], cov1.root.shape[1]) - inside,
    )
    frame = scale.new_zeros(len(scale), inside + off.shape[1])
    frame[covered, :inside], frame[~covered, inside:] = on, off
    return frame, inside


def _diagonalise(root0: Tensor, root1: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """W, W⁻¹, log |det W| and (2, k) variances v with root_i · root_iᵀ = W · diag(v_i) · Wᵀ.

    This is a generalised SVD. It works on roots, so it loses half as many digits as whitening the
    matrices would, and it counts the zero variances from the ranks, with no threshold.
    """
    (rank, rank0), rank1 = root0.shape, root1.shape[1]
    sizes = torch.stack(
        [root.norm(dim=0).log().mean().nan_to_num().exp() for root in (root0, root1)]
    )
    stacked, triangle = torch.linalg.qr(torch.cat([root0 / sizes[0], root1 / sizes[1]], 1).mT)
    cosines, sines = stacked.split([rank0, rank1])
    _, values, rotation = torch.linalg.svd(cosines)
    # Cosines near 1 cannot tell their directions apart, but the sines can.
    large = int((values.square() > 0.5).sum())
    rotation[:large] = torch.linalg.svd(sines @ rotation[:large].mT).Vh.flip(0) @ rotation[:large]
    variances = torch.stack([(part @ rotation.mT).square().sum(0) for part in (cosines, sines)])
    variances[0, rank0:] = 0
    variances[1, : rank - rank1] = 0
    unmixing = torch.linalg.solve_triangular(triangle, rotation.mT, upper=True).mT
    log_det = triangle.diagonal().abs().log().sum()
    return (rotation @ triangle).mT, unmixing, log_det, variances * sizes[:, None].square()
