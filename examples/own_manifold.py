"""A manifold of your own, in five methods: the projective plane, of undirected axes in space."""

import matplotlib.pyplot as plt
import torch
from _cli import arguments

import manifold_fm as mfm


class ProjectivePlane(mfm.Manifold):
    """An axis ±n is stored as the matrix n·nᵀ, and distance is the angle between axes."""

    dim, point_shape = 2, (3, 3)

    def exp(self, x, v):
        turn = torch.linalg.matrix_exp((v @ x - x @ v).contiguous())
        return turn @ x @ turn.mT

    def log(self, x, y):
        across = self.to_tangent(x, y)
        cosine = 2 * (x * y).sum((-2, -1)) - 1
        double_angle = torch.atan2(2 * self.norm(x, across), cosine)
        return across / torch.sinc(double_angle / torch.pi)[..., None, None]

    def metric(self, x, u, v):
        return (u * v).sum((-2, -1)) / 2

    def project(self, x):
        axis = torch.linalg.eigh(x + x.mT).eigenvectors[..., -1:]
        return axis @ axis.mT

    def to_tangent(self, x, v):
        v = (v + v.mT) / 2
        return x @ v + v @ x - 2 * x @ v @ x


def axes_of(x):
    axis = torch.linalg.eigh(x).eigenvectors[..., -1]
    return torch.cat([axis, -axis])


args = arguments(__doc__, "own_manifold")
torch.manual_seed(0)
space, sphere = ProjectivePlane(), mfm.Sphere(2)
girdle = sphere.project(torch.randn(200 if args.quick else 4000, 3) * torch.tensor([0.1, 1, 2]))
points = girdle[:, :, None] * girdle[:, None]

mfm.testing.check_manifold(space, space.project(points.double()))
flow = mfm.fit(points, space, max_seconds=2 if args.quick else 60, seed=0)

probes = mfm.Uniform(sphere).sample(50 if args.quick else 4000)
density = flow.log_prob(probes[:, :, None] * probes[:, None], rtol=1e-2, atol=1e-2).exp()
masses = 2 * torch.pi * density  # The whole space has an area of 2π.
print(f"The density integrates to {masses.mean():.2f} ± {masses.std() / len(masses) ** 0.5:.2f}.")

figure, (left, right) = plt.subplots(
    1, 2, figsize=(13, 3.8), layout="constrained", subplot_kw={"projection": "mollweide"}
)
mfm.plots.samples(sphere, axes_of(points), left, s=1).set_title("Both ends of each axis")
mfm.plots.samples(sphere, axes_of(flow.sample(len(points))), right, s=1).set_title("Samples")
figure.savefig(args.out, dpi=110)
print(f"Wrote {args.out}")
