"""Flow matching on Riemannian manifolds."""

from . import schedules as schedules
from .manifolds.base import Manifold as Manifold
from .manifolds.euclidean import Euclidean as Euclidean
from .paths.geodesic import GeodesicPath as GeodesicPath
