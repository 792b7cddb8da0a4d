"""Format 2: every kind of object that a file may hold, and the entries that describe it.

These names are the format, and must not change. Classes, attributes and constructors may.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import schedules
from ..couplings import EntropicTransport, OptimalTransport, Paired
from ..distributions import SourceData, Standard, Uniform, WrappedNormal
from ..fields.element_field import ElementField
from ..fields.embeddings import Conditioning, Encoder, Features, Labels
from ..fields.endpoint import EndpointField
from ..fields.jumps import Jumps
from ..fields.multiscale import MultiScaleField
from ..fields.network import ResidualNetwork
from ..manifolds.chain import Chain, Cloud, ElementChart
from ..manifolds.charts import NormalChart, Whitening
from ..manifolds.composite import FactorChart
from ..manifolds.euclidean import Euclidean
from ..manifolds.hyperboloid import Hyperboloid
from ..manifolds.mesh.mesh import Mesh, MeshChart
from ..manifolds.poincare import PoincareBall
from ..manifolds.power import Power
from ..manifolds.product import Product
from ..manifolds.simplex import LogRatioChart, Simplex
from ..manifolds.so3 import SO3
from ..manifolds.spd import SPD
from ..manifolds.sphere import Sphere
from ..manifolds.torus import Torus
from ..manifolds.warps import Warp
from ..mixtures.anchored import AnchoredMixture
from ..mixtures.autoregressive import AutoregressiveMixture
from ..mixtures.chain import ChainMixture
from ..mixtures.classes import Guided
from ..mixtures.normal import NormalMixture, Normals
from ..mixtures.recurrent import ChainNetwork
from ..mixtures.steps import Offsets, Steps
from ..mixtures.trend import Trend
from ..mixtures.vertex import VertexMixture
from ..paths.blur import BlurPath
from ..paths.gaussian import Family, GaussianPath
from ..paths.geodesic import GeodesicPath
from ..paths.premetric import PremetricPath
from .charted import ChartedBase, ChartedField


class Kind(NamedTuple):
    """`entries` are written as `name`, or as `name=attribute` where the live object's differs.

    `build`, or else the class, makes the object from their values in that order. An entry that an
    earlier file lacks is None.
    """

    cls: type
    entries: str = ""
    build: Callable[..., Any] | None = None

    @property
    def attributes(self) -> dict[str, str]:
        """The attribute that each entry is read from."""
        return {entry.split("=")[0]: entry.split("=")[-1] for entry in self.entries.split()}


KINDS = {
    "euclidean": Kind(Euclidean, "dim"),
    "sphere": Kind(Sphere, "dim"),
    "torus": Kind(Torus, "dim"),
    "simplex": Kind(Simplex, "dim"),
    "hyperboloid": Kind(Hyperboloid, "dim curvature"),
    "poincare_ball": Kind(PoincareBall, "dim curvature"),
    "so3": Kind(SO3),
    "spd": Kind(SPD, "n metric=metric_name"),
    "product": Kind(Product, "factors weights", lambda spaces, w: Product(*spaces, weights=w)),
    "power": Kind(Power, "manifold n"),
    "chain": Kind(Chain, "element rigid", lambda element, rigid: Chain(element, rigid=rigid)),
    "cloud": Kind(Cloud, "element rigid", lambda element, rigid: Cloud(element, rigid=rigid)),
    "mesh": Kind(
        Mesh,
        "vertices faces eigenpairs diffusion_time",
        lambda vertices, faces, k, time: Mesh(vertices, faces, eigenpairs=k, diffusion_time=time),
    ),
    "warp": Kind(Warp, "table"),
    "whitening": Kind(Whitening, "shift spread rotation scales warp"),
    "normal_chart": Kind(NormalChart, "manifold centre whitening"),
    "log_ratio_chart": Kind(LogRatioChart, "manifold floor whitening"),
    "factor_chart": Kind(FactorChart, "manifold charts whitening"),
    "element_chart": Kind(ElementChart, "manifold chart=inner"),
    "mesh_chart": Kind(MeshChart, "manifold space"),
    "standard": Kind(Standard, "manifold"),
    "uniform": Kind(Uniform, "manifold"),
    "wrapped_normal": Kind(WrappedNormal, "manifold loc scale"),
    "source_data": Kind(SourceData, "manifold"),
    "normals": Kind(Normals, "manifold anchors means roots"),
    "normal_mixture": Kind(NormalMixture, "labels shares normals backgrounds weights"),
    "vertex_mixture": Kind(VertexMixture, "manifold labels shares values normals weights"),
    "trend": Kind(Trend, "space mean spread limits weights lifted label_places label_counts"),
    "anchored_mixture": Kind(AnchoredMixture, "marginal share chart embedding anchors scales"),
    "autoregressive_mixture": Kind(
        AutoregressiveMixture, "marginal share chart embedding centre root components width layers"
    ),
    "offsets": Kind(Offsets, "space view centre"),
    "steps": Kind(Steps, "offsets mean spread trends roots"),
    "chain_network": Kind(ChainNetwork, "steps encoder shares width components head_width"),
    "chain_mixture": Kind(ChainMixture, "manifold chart network"),
    "guided": Kind(Guided, "base=law guidance"),
    "charted_base": Kind(ChartedBase, "chart base=inner"),
    "linear": Kind(schedules.Linear),
    "polynomial": Kind(schedules.Polynomial, "power"),
    "cosine": Kind(schedules.Cosine),
    "exponential": Kind(schedules.Exponential, "kappa_min"),
    "two_stage": Kind(schedules.TwoStage, "switch last"),
    "sharpening": Kind(schedules.Sharpening, "switch last"),
    "straight": Kind(schedules.Straight, "last"),
    "geodesic_path": Kind(GeodesicPath, "manifold schedule"),
    "blur_path": Kind(BlurPath, "manifold schedule scale"),
    "premetric_path": Kind(
        PremetricPath,
        "manifold premetric=own_premetric schedule tolerance",
        lambda space, d, kappa, tolerance: PremetricPath(space, d, kappa, tolerance=tolerance),
    ),
    "gaussian_path": Kind(
        GaussianPath,
        "manifold coefficients noise_scale",
        lambda space, coefficients, scale: GaussianPath(space.dim, coefficients, scale),
    ),
    "gaussian_family": Kind(Family, "name parameters"),
    "paired": Kind(Paired),
    "optimal_transport": Kind(OptimalTransport, "manifold"),
    "entropic_transport": Kind(EntropicTransport, "manifold regularisation"),
    "labels": Kind(Labels, "values width"),
    "features": Kind(Features, "mean spread width warp columns summary_width layers"),
    "encoder": Kind(Encoder, "encoder shape outputs width columns summary_width layers"),
    "conditioning": Kind(Conditioning, "names per_element readers"),
    "network": Kind(
        ResidualNetwork, "centre length outputs width layers waves=wave_count grid=grid_shape"
    ),
    "multiscale_field": Kind(
        MultiScaleField,
        "manifold network schedule speed conditioning normals first_log_snr shares needs_recipe",
    ),
    "element_field": Kind(
        ElementField, "manifold encoder width layers pairs schedule speed length needs_recipe"
    ),
    "endpoint_field": Kind(EndpointField, "network path"),
    "charted_field": Kind(ChartedField, "chart field=inner"),
    "jumps": Kind(Jumps, "space network anchor size conditioning chart"),
}
NAMES = {kind.cls: name for name, kind in KINDS.items()}
