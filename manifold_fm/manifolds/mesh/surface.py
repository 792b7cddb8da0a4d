"""The geometry of a clean mesh's faces, and straight walks across them, in NumPy."""

import numpy as np

from .cleaning import area_vectors, edges, twins

_MAX_CROSSINGS = 20_000


def apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """(..., i, j) matrices times (..., j) vectors."""
    return np.einsum("...ij,...j->...i", matrices, vectors)


class Surface:
    """Tables with one row per face. A point is a face and three barycentric weights."""

    def __init__(self, vertices: np.ndarray, faces: np.ndarray):
        self.vertices, self.faces, self.corners = vertices, faces, vertices[faces]
        sides, vectors = edges(self.corners), area_vectors(self.corners)
        self.areas = np.linalg.norm(vectors, axis=1)
        self.normals = vectors / self.areas[:, None]
        # Row i is the gradient of the weight of corner i.
        self.gradients = np.cross(self.normals[:, None], sides) / (2 * self.areas[:, None, None])
        first = sides[:, 0] / np.linalg.norm(sides[:, 0], axis=1, keepdims=True)
        self.frames = np.stack([first, np.cross(self.normals, first)], 1)

        twin = twins(faces)
        self.on_boundary = (twin == np.arange(len(twin))).reshape(-1, 3)
        self.corner_normals = self._vertex_normals(sides)[faces]
        self._neighbour, self._unfolding = twin // 3, self._unfoldings(twin, sides.reshape(-1, 3))

    def weights(self, face: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The barycentric weights of x's shadow on the plane of its face."""
        weights = apply(self.gradients.take(face, 0), x - self.corners[face, 0])
        weights[..., 0] += 1
        return weights

    def point(self, face: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The point with these barycentric weights."""
        corners = self.corners.take(face, 0)
        # Summing edges keeps a flat mesh's height exact, and the digits of a distant mesh.
        first = corners[..., 0, :]
        return first + apply((corners[..., 1:, :] - first[..., None, :]).mT, weights[..., 1:])

    def walk(
        self, face: np.ndarray, x: np.ndarray, v: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Go straight from x by v, unfolding each edge and rebounding from a boundary.

        Returns the last face, the end point, and the (n, 3, 3) map that carries tangents there.
        """
        frames = self.frames.take(face, 0)
        v = np.where(np.isinf(v), np.nan, v)
        carried = np.concatenate([v[:, None], frames], 1) @ self.gradients.take(face, 0).mT
        # Rows: the point's weights, then the changes in them along v and along the frame.
        state = np.concatenate([self.weights(face, x).clip(0)[:, None], carried], 1)
        state[:, 0] /= state[:, 0].sum(1, keepdims=True)
        end_face, end, rows = face.copy(), state, np.arange(len(face))
        for _ in range(_MAX_CROSSINGS):
            leaving = state[:, 0] + state[:, 1] < 0
            going = np.flatnonzero(leaving[:, 0] | leaving[:, 1] | leaving[:, 2])
            if not len(going):
                break
            rows, state, each = rows[going], state.take(going, 0), np.arange(len(going))
            exits = np.full((len(rows), 3), np.inf)
            np.divide(state[:, 0], -state[:, 1], out=exits, where=leaving[going])
            side = exits.argmin(1)
            done = exits[each, side, None] * state[:, 1]
            state[:, 0] += done
            state[:, 1] -= done
            state[each, 0, side] = 0
            edge = 3 * end_face[rows] + side
            state = state @ self._unfolding.take(edge, 0)
            np.maximum(state[:, 0], 0, out=state[:, 0])
            end_face[rows], end[rows] = self._neighbour[edge], state
        else:
            end[rows] = np.nan
        corners = self.corners.take(end_face, 0)
        transport = (end[:, 2:, 1:] @ (corners[:, 1:] - corners[:, :1])).mT @ frames
        return end_face, self.point(end_face, end[:, 0] + end[:, 1]), transport

    def _vertex_normals(self, sides: np.ndarray) -> np.ndarray:
        """Unit means of the faces' normals, weighted by their angles at the vertex."""
        cosines = -(np.roll(sides, 1, 1) * np.roll(sides, -1, 1)).sum(-1)
        angles = np.arctan2(2 * self.areas[:, None], cosines)
        total = np.zeros_like(self.vertices)
        np.add.at(total, self.faces, angles[..., None] * self.normals[:, None])
        return total / np.linalg.norm(total, axis=1, keepdims=True).clip(1e-12)

    def _unfoldings(self, twin: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """For each edge, its face's corners in weights of the face beyond, laid in one plane.

        Beyond a boundary lies the face's own mirror image.
        """
        edge = np.arange(len(twin))
        mirrored = twin == edge
        start = np.roll(self.corners, -1, 1).reshape(-1, 3)
        along = ((self.corners.reshape(-1, 3) - start) * sides).sum(1) / (sides**2).sum(1)
        far = -self.areas[edge // 3] / self.areas[twin // 3]
        at_end = along - far * np.where(mirrored, along, 1 - along[twin])
        apex, new_apex = edge % 3, twin % 3
        new_start, new_end = (new_apex + 2 - mirrored) % 3, (new_apex + 1 + mirrored) % 3
        matrices = np.zeros((len(twin), 3, 3))
        matrices[edge, (apex + 1) % 3, new_start] = matrices[edge, (apex + 2) % 3, new_end] = 1
        matrices[edge, apex, new_apex], matrices[edge, apex, new_end] = far, at_end
        matrices[edge, apex, new_start] = 1 - far - at_end
        return matrices
