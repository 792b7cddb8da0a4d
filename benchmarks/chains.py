"""Densities of chains, beside simpler models."""

import argparse
import resource
import time
import warnings
from pathlib import Path

import chain_tasks
import torch
from torch import nn
from torch.distributions import VonMises
from torch.nn.utils.rnn import pad_sequence

import manifold_fm as mfm

SECONDS = {"basins": 240, "turns": 240, "proteins": 600, "frames": 600, "walks": 60, "swings": 60}
QUIET = {"progress": False}
# A flow's exact density is slow, so it is taken on so many test rows, to about 0.01.
SOLVED_ROWS, LOOSE = 300, {"rtol": 1e-3, "atol": 1e-3}


def fitted(task, space, seconds, seed, **options):
    (x, c), (held, held_c) = task.train, task.validation
    given = {"condition": c, "validation": held, "validation_condition": held_c}
    return mfm.fit(x, space, **given, max_seconds=seconds, seed=seed, **options, **QUIET)


def figure(name, task, flow):
    x, condition = task.test
    if name == "frames":
        solver = {"steps": 32} if flow.history["kept"] == "flow" else {}
        return shares(flow.sample(2000, **solver))
    if flow.history["kept"] == "flow":
        task, x = task._replace(truth=task.truth[:SOLVED_ROWS]), x[:SOLVED_ROWS]
    return f"{task.figure(flow.log_prob(x, condition=condition, **LOOSE)):.3f}"


def shares(poses):
    return "{:.1%} spaced, {:.1%} helix".format(*chain_tasks.frame_figures(poses))


def gaps(task, flow):
    """For gaps in the middle of 200 test pieces, the share whose CA atoms all join up."""
    known, found = task.test[0][:: len(task.test[0]) // 200][:200], []
    for size in (1, 2, 4, 8):
        keep = (torch.arange(16) < 4) | (torch.arange(16) >= 4 + size)
        with warnings.catch_warnings(action="ignore"):  # It says what this counts.
            filled = flow.sample(len(known), known=known, keep=keep)[:, 3 : 5 + size]
        joined = [chain_tasks.frame_figures(row)[0] == 1 for row in filled]
        found.append(f"{size}: {sum(joined) / len(joined):.0%}")
    return ", ".join(found)


def independent(task, seconds, seed):
    """One mixture for all elements, or for each amino acid."""
    (x, c), (test, test_c) = (
        [p if p is None else torch.cat([*p]) for p in part] for part in (task.train, task.test)
    )
    flow = mfm.fit(
        x, task.space.element, condition=c, keep="mixture", max_seconds=seconds, seed=seed, **QUIET
    )
    logs = flow.log_prob(test, condition=test_c).split([*map(len, task.test[0])])
    return f"{task.figure(torch.stack([row.sum() for row in logs])):.3f}"


class Gru(nn.Module):
    """One GRU reads the sequence both ways, and another gives each residue a von Mises mixture."""

    def __init__(self, width=128, components=24):
        super().__init__()
        self.tokens = nn.Embedding(len(chain_tasks.AMINO_ACIDS), 32)
        self.reader = nn.GRU(32, width // 2, batch_first=True, bidirectional=True)
        self.writer = nn.GRU(width + 4, width, batch_first=True)
        self.head = nn.Linear(width, 5 * components)
        nn.init.uniform_(self.head.bias[components : 3 * components], -3, 3)

    def forward(self, rows, tokens):
        x, lengths = pad_sequence(rows, True).float(), torch.tensor([*map(len, rows)])
        letters = self.tokens(pad_sequence(tokens, True))
        packed = nn.utils.rnn.pack_padded_sequence(letters, lengths, True, enforce_sorted=False)
        context = nn.utils.rnn.pad_packed_sequence(self.reader(packed)[0], True)[0]
        past = nn.functional.pad(torch.cat([x.cos(), x.sin()], -1), (0, 0, 1, -1))
        out = self.head(self.writer(torch.cat([context, past], -1))[0]).unflatten(-1, (5, -1))
        laws = VonMises(out[..., 1:3, :], (out[..., 3:, :] + 2).clamp(-3, 8).exp())
        logs = (laws.log_prob(x[..., None]).sum(-2) + out[..., 0, :].log_softmax(-1)).logsumexp(-1)
        return (logs * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)


def recurrent(task, seconds, seed):
    """The test figure at the weights that are best on the validation rows."""
    torch.manual_seed(seed)
    net, (x, c), started, found = Gru(), task.train, time.perf_counter(), []
    optimizer = torch.optim.AdamW(net.parameters())
    batches = torch.tensor([*map(len, x)]).argsort().split(16)
    while (done := (time.perf_counter() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, 1.5 * (1 - done))
        for batch in torch.randperm(len(batches)):
            rows = [x[i] for i in batches[batch]]
            optimizer.zero_grad()
            (-net(rows, [c[i] for i in batches[batch]]).sum() / sum(map(len, rows))).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        with torch.no_grad():
            found.append((-float(net(*task.validation).sum()), task.figure(net(*task.test))))
    return f"{min(found)[1]:.3f}"


def row(name, args):
    task, seconds = chain_tasks.load(name, args.data, args.seed), args.seconds or SECONDS[name]
    started = time.perf_counter()
    flow = fitted(task, task.space, seconds, args.seed)
    spent = time.perf_counter() - started
    cells = {"`fit`": figure(name, task, flow), "Seconds": f"{spent:.0f}"}
    cells["Peak GB so far"] = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}"
    budget = args.baseline_seconds, args.seed
    if name == "frames":
        cells["The test rows"], cells["Gaps joined"] = shares(task.test[0]), gaps(task, flow)
    if budget[0] and name != "frames":
        cells["Independent elements"] = independent(task, budget[0] / 6, args.seed)
    if budget[0] and name in ("basins", "turns", "frames"):
        cells['`keep="flow"`'] = figure(name, task, fitted(task, task.space, *budget, keep="flow"))
    if budget[0] and name in ("basins", "turns"):
        flat = task.space.of_length(len(task.test[0][0]))
        cells["`fit` on `Power`"] = figure(name, task, fitted(task, flat, *budget))
    if budget[0] and name == "proteins":
        cells["GRU"] = recurrent(task, *budget)
    print(f"  {name}: {cells}", flush=True)
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--seconds", type=float, help="for `fit`, in place of each task's own")
    parser.add_argument("--baseline-seconds", type=float, default=120, help="0 leaves them out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    results = {name: row(name, args) for name in args.tasks}
    columns = list(dict.fromkeys(column for cells in results.values() for column in cells))
    rows = [["Task", *columns], ["---"] * (1 + len(columns))]
    rows += [[name, *(cells.get(c, "") for c in columns)] for name, cells in results.items()]
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
