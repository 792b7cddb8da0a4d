import math

import pytest
import torch
from scipy.interpolate import BSpline

from manifold_fm.fields.grid import ScaleGrid
from manifold_fm.fields.layers import Dense
from manifold_fm.fields.network import ResidualNetwork


def filled(dim, log_size=12, window=2):
    grid = ScaleGrid(dim, log_size, window).double()
    torch.nn.init.normal_(grid.table)
    return grid


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_one_entry_of_the_table_gives_a_product_of_scipys_quadratic_splines(dim):
    # At this noise level the first of two levels has all the weight, and cells of size 1.
    grid, log_snr = filled(dim, 20), torch.full((300,), 1e-9, dtype=torch.float64)
    middle = torch.full((dim, 1), 2 * (0.5 - 0.37), dtype=torch.float64)
    row = torch.autograd.grad(grid(middle, log_snr[:1])[0].sum(), grid.table)[0][:, 0].argmax()
    grid.table.data.zero_()[row] = 1
    position = middle + 8 * torch.rand(dim, 300, dtype=torch.float64) - 4
    spline = BSpline.basis_element([-1.5, -0.5, 0.5, 1.5], extrapolate=False)
    expected = torch.from_numpy(spline((position - middle) / 2)).nan_to_num().prod(0)
    torch.testing.assert_close(grid(position, log_snr)[0] / 12, expected, atol=1e-6, rtol=0)


def test_it_is_continuously_differentiable_where_levels_change():
    grid, position = filled(2), torch.randn(2, 50, dtype=torch.float64)
    sides = []
    for side in (-1e-7, 1e-7):
        log_snr = torch.full((50,), 3 * math.log(2) + side, dtype=torch.float64)
        sides.append(torch.func.jvp(grid, (position, log_snr), (0 * position + 1, 0 * log_snr + 1)))
    torch.testing.assert_close(*sides, atol=1e-3, rtol=0)


def test_first_and_second_derivatives_match_differences():
    grid, log_snr = filled(2, 4), torch.rand(3, dtype=torch.float64)

    def read(position, table):
        return torch.func.functional_call(grid, {"table": table}, (position, log_snr))

    position = torch.randn(2, 3, dtype=torch.float64)
    for moving in (position, position.clone().requires_grad_()):
        assert torch.autograd.gradcheck(read, (moving, grid.table))
        assert torch.autograd.gradgradcheck(read, (moving, grid.table))


def test_a_wide_layer_is_a_linear_one_on_large_batches_too():
    layer, x = Dense(128, 160), torch.randn(1000, 128)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5, rtol=0)


def test_bfloat16_is_for_training_alone_and_leaves_fine_positions_apart(monkeypatch):
    monkeypatch.setattr("manifold_fm.fields.layers.has_fast_bfloat16", lambda device: True)
    network = ResidualNetwork(torch.zeros(2), 1.0, 2, grid=(12, 2))
    for weights in (network.grid.table, network.last.weight):
        torch.nn.init.normal_(weights, std=0.1)
    x, rest = 1 + 1e-3 * torch.rand(200, 2), (torch.full((200,), 9.0), torch.ones(200))
    mixed, exact = network(x, *rest), network.eval()(x, *rest)
    assert 0 < (mixed - exact).std() < 0.02 * exact.std(0).mean()
    torch.testing.assert_close(network.train()(x.requires_grad_(), *rest), exact)
