"""Triangle meshes."""

from .mesh import Mesh as Mesh
