"""Flow matching on Riemannian manifolds."""

from . import schedules, testing
from .couplings import EntropicTransport, Independent, OptimalTransport, Paired
from .distributions import Standard, Uniform, WrappedNormal
from .exact.covariances import LowRank
from .exact.gaussian import GaussianFlow
from .exact.marginal import MarginalFlow
from .flows.flow import Flow
from .manifolds.base import Manifold
from .manifolds.euclidean import Euclidean
from .manifolds.hyperboloid import Hyperboloid
from .manifolds.poincare import PoincareBall
from .manifolds.power import Power
from .manifolds.product import Product
from .manifolds.so3 import SO3
from .manifolds.sphere import Sphere
from .manifolds.torus import Torus
from .paths.base import Path, PathSample
from .paths.gaussian import GaussianPath
from .paths.geodesic import GeodesicPath
from .paths.premetric import PremetricPath
from .solvers.divergence import divergence
from .solvers.integrate import integrate
from .training.loss import cfm_loss
from .training.trainer import Trainer

__all__ = [
    "EntropicTransport",
    "Euclidean",
    "Flow",
    "GaussianFlow",
    "GaussianPath",
    "GeodesicPath",
    "Hyperboloid",
    "Independent",
    "LowRank",
    "Manifold",
    "MarginalFlow",
    "OptimalTransport",
    "Paired",
    "Path",
    "PathSample",
    "PoincareBall",
    "Power",
    "PremetricPath",
    "Product",
    "SO3",
    "Sphere",
    "Standard",
    "Torus",
    "Trainer",
    "Uniform",
    "WrappedNormal",
    "cfm_loss",
    "divergence",
    "integrate",
    "schedules",
    "testing",
]
