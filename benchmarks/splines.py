"""zuko's neural spline flows, on angles of equal volume."""

import copy
import math
import time

import torch
import zuko
from scipy.spatial.transform import Rotation

import manifold_fm as mfm

# (Transforms, hidden units, bins).
SIZES = {"small": (3, 64, 8), "medium": (4, 128, 16), "large": (6, 256, 24)}
BATCH, LEARNING_RATE, CHECKS = 256, 3e-3, 30


def angles(space, x):
    """Coordinates in [−π, π] or on the line, and the log of their volume over the manifold's."""
    if isinstance(space, mfm.Sphere):
        return torch.stack([math.pi * x[:, 2], x[:, 1].atan2(x[:, 0])], 1), math.log(math.pi)
    if isinstance(space, mfm.SO3):
        euler = torch.tensor(Rotation.from_matrix(x.numpy()).as_euler("ZYZ"))
        euler[:, 1] = math.pi * euler[:, 1].cos()
        return euler, math.log(math.pi)
    return x, 0.0


def fit(task, size, seconds):
    """log_prob(x, c) of the weights that score best on the validation rows."""
    started, (transforms, width, bins) = time.perf_counter(), SIZES[size]
    x, c = angles(task.space, task.train[0])[0], task.train[1]
    is_flat = isinstance(task.space, mfm.Euclidean)
    shift, scale = (x.mean(0), x.std(0)) if is_flat else (0.0, torch.ones(1))
    centre, spread = c.mean(0), c.std(0)
    kind = zuko.flows.NSF if is_flat else zuko.flows.NCSF
    flow = kind(
        x.shape[1], c.shape[1], bins=bins, transforms=transforms, hidden_features=[width] * 2
    )

    def prepared(x, c):
        z, gain = angles(task.space, x)
        return (
            ((z - shift) / scale).float(),
            ((c - centre) / spread).float(),
            gain - scale.log().sum(),
        )

    @torch.no_grad()
    def log_prob(x, c):
        z, c, gain = prepared(x, c)
        return flow(c).log_prob(z).double() + gain

    x, c, _ = prepared(*task.train)
    optimizer = torch.optim.Adam(flow.parameters(), LEARNING_RATE, fused=True)
    best, checks, share = (-math.inf, None), 0, 0.0
    while share < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * math.cos(math.pi / 2 * share) ** 2
        rows = torch.randint(len(x), (BATCH,))
        optimizer.zero_grad()
        (-flow(c[rows]).log_prob(x[rows]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()
        share = (time.perf_counter() - started) / seconds
        if share >= ((checks + 1) / CHECKS) ** 2:  # Often at first, for small data sets.
            checks, score = checks + 1, float(log_prob(*task.validation).mean())
            if score > best[0]:
                best = score, copy.deepcopy(flow.state_dict())
    flow.load_state_dict(best[1])
    return log_prob
