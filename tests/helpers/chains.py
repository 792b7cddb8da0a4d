"""Chains with a known law, and fields with random weights."""

import torch
from spaces import random_points
from torch.distributions import Categorical, VonMises

import manifold_fm as mfm

ANGLES, POSES = mfm.Chain(mfm.Torus(2)), mfm.Product(mfm.SO3(), mfm.Euclidean(3))
MEANS = torch.tensor([[-63.0, -43], [-120, 130], [-70, 145], [60, 35]]).double().deg2rad()
BASINS = VonMises(MEANS, torch.tensor([[60.0, 50], [8, 10], [25, 15], [40, 20]]).double())
START = torch.tensor([0.45, 0.3, 0.18, 0.07]).double()
MOVES = (
    torch.tensor([[88, 4, 5, 3], [6, 70, 20, 4], [20, 25, 45, 10], [15, 35, 35, 15]]).double() / 100
)


def basins(n, length):
    """Pairs of angles from a hidden Markov chain."""
    states = [Categorical(START).sample((n,))]
    for _ in range(length - 1):
        states.append(Categorical(MOVES[states[-1]]).sample())
    states = torch.stack(states, 1)
    return VonMises(MEANS[states], BASINS.concentration[states]).sample()


def forward_backward(x, seen):
    """The log density of the `seen` elements of (n, L, 2) rows, and each state's chance."""
    fits = BASINS.log_prob(x[..., None, :].double()).sum(-1).exp().where(seen[:, None], 1)
    ahead, behind = [START * fits[:, 0]], [torch.ones_like(fits[:, 0])]
    for i in range(1, x.shape[1]):
        ahead.append(ahead[-1] @ MOVES * fits[:, i])
        behind.insert(0, (behind[0] * fits[:, -i]) @ MOVES.T)
    evidence = ahead[-1].sum(1)
    return evidence.log(), torch.stack(ahead, 1) * torch.stack(behind, 1) / evidence[:, None, None]


def random_rows(element, lengths):
    """A list of float64 rows."""
    return list(random_points(element, sum(lengths)).split(list(lengths)))


def pad(rows, value=torch.nan, extra=0):
    """The rows as one tensor, and its mask."""
    x = torch.nn.utils.rnn.pad_sequence(rows, True, value)
    x = torch.cat([x, x.new_full((len(x), extra, *x.shape[2:]), value)], 1)
    return x, torch.arange(x.shape[1]) < torch.tensor([*map(len, rows)])[:, None]


def random_field(space, encoder=None):
    field = mfm.ElementField(space, encoder, width=16, layers=2).double()
    torch.nn.init.normal_(field.last.weight, std=0.2)
    return field.eval()
