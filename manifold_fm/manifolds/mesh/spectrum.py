"""Laplace-Beltrami eigenpairs, and the embeddings whose distances are spectral premetrics."""

import numpy as np

from .surface import Surface


def eigenpairs(surface: Surface, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The lowest `count` positive eigenvalues, and their (V, count) eigenfunctions.

    Linear finite elements, with no flux through a boundary. Each function has mean square 1.
    """
    from scipy.sparse import coo_array, diags_array
    from scipy.sparse.linalg import eigsh

    faces, areas, size = surface.faces, surface.areas, len(surface.vertices)
    blocks = areas[:, None, None] * surface.gradients @ surface.gradients.mT
    stiffness = coo_array((blocks.ravel(), (faces.repeat(3, 1).ravel(), np.tile(faces, 3).ravel())))
    root_mass = np.sqrt(np.bincount(faces.ravel(), areas.repeat(3)) / (3 * areas.sum()))
    scaling = diags_array(1 / root_mass)
    values, functions = eigsh(
        (scaling @ stiffness @ scaling).tocsc(),
        min(count + 1, size - 1),
        sigma=-1e-2,
        v0=np.random.default_rng(0).standard_normal(size),
    )
    order = values.argsort()[1:]
    return values[order] / areas.sum(), functions[:, order] / root_mass[:, None]


def embedding(
    values: np.ndarray, functions: np.ndarray, diffusion_time: float | None
) -> np.ndarray:
    """√w(λ_i) · φ_i at each vertex, scaled to keep short lengths on average."""
    relative = values / values[0]
    if diffusion_time is None:
        weights = relative**-2
    else:
        weights = np.exp(-2 * diffusion_time * (relative - 1))
    # The mean of ‖∇φ‖² is λ, and an isometry's squared gradients sum to 2.
    return np.ascontiguousarray(functions * np.sqrt(2 * weights / (weights @ values)))
