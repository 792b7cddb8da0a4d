"""Flow matching on Riemannian manifolds."""

from . import metrics, plots, schedules, testing
from .couplings import Coupling, EntropicTransport, Independent, OptimalTransport, Paired
from .distributions import Base, Standard, Uniform, WrappedNormal
from .exact.covariances import LowRank
from .exact.gaussian import GaussianFlow
from .exact.marginal import MarginalFlow
from .fields.element_field import ElementField
from .fields.endpoint import EndpointField
from .fields.multiscale import MultiScaleField, Network
from .flows.flow import Flow
from .flows.flow_map import FlowMap
from .manifolds import shapes
from .manifolds.base import Manifold
from .manifolds.chain import Chain, Cloud
from .manifolds.charts import Chart
from .manifolds.euclidean import Euclidean
from .manifolds.geomstats_adapter import from_geomstats
from .manifolds.hyperboloid import Hyperboloid
from .manifolds.mesh import Mesh
from .manifolds.poincare import PoincareBall
from .manifolds.power import Power
from .manifolds.product import Product
from .manifolds.simplex import Simplex
from .manifolds.so3 import SO3
from .manifolds.spd import SPD
from .manifolds.sphere import Sphere
from .manifolds.torus import Torus
from .paths.base import Kernels, Path, PathSample
from .paths.blur import BlurPath
from .paths.gaussian import GaussianPath
from .paths.geodesic import GeodesicPath
from .paths.premetric import PremetricPath
from .solvers.divergence import divergence
from .solvers.integrate import integrate
from .training.distill import distill
from .training.fit import fit, make_recipe
from .training.loop import Progress
from .training.loss import cfm_loss
from .training.recipe import Recipe
from .training.regression import Batch, Data
from .training.trainer import Trainer
from .training.tuning import Tuning

__all__ = [
    "Base",
    "Batch",
    "BlurPath",
    "Chain",
    "Chart",
    "Cloud",
    "Coupling",
    "Data",
    "ElementField",
    "EndpointField",
    "EntropicTransport",
    "Euclidean",
    "Flow",
    "FlowMap",
    "GaussianFlow",
    "GaussianPath",
    "GeodesicPath",
    "Hyperboloid",
    "Independent",
    "Kernels",
    "LowRank",
    "Manifold",
    "MarginalFlow",
    "Mesh",
    "MultiScaleField",
    "Network",
    "OptimalTransport",
    "Paired",
    "Path",
    "PathSample",
    "PoincareBall",
    "Power",
    "PremetricPath",
    "Product",
    "Progress",
    "Recipe",
    "SO3",
    "SPD",
    "Simplex",
    "Sphere",
    "Standard",
    "Torus",
    "Trainer",
    "Tuning",
    "Uniform",
    "WrappedNormal",
    "cfm_loss",
    "distill",
    "divergence",
    "fit",
    "from_geomstats",
    "integrate",
    "make_recipe",
    "metrics",
    "plots",
    "schedules",
    "shapes",
    "testing",
]
