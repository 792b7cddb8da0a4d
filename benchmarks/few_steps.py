"""How near a distilled map's samples are to the data, beside the full solve's."""

import argparse
import time
from pathlib import Path

import data
import torch
from timing import take_turns

import manifold_fm as mfm

SAMPLES, WIDTHS = 10_000, (0.05, 0.5)


def report(name, args):
    space, points, _ = data.load(name, args.data)
    train, validation, _ = data.split(points, 0)
    if args.models:
        flow = mfm.Flow.load(args.models / f"{name}-0.safetensors")
    else:
        flow = mfm.fit(train, space, validation=validation, seed=0, progress=False, device="cpu")
    started = time.perf_counter()
    fast = mfm.distill(flow, train, steps=args.steps, seed=0, progress=False, device="cpu")
    seconds = time.perf_counter() - started
    times = take_turns({"full": lambda: flow.sample(SAMPLES), "one": lambda: fast.sample(SAMPLES)})
    torch.manual_seed(0)
    samples = [flow.base.sample(SAMPLES), flow.sample(SAMPLES), flow.sample(SAMPLES)]
    samples += [fast.sample(SAMPLES, steps) for steps in (1, 2, 4)]
    for width in WIDTHS:
        base, full, again, *few = (mfm.metrics.squared_mmd(space, x, train, width) for x in samples)
        cells = " | ".join(f"{(value - full) / base:+.2%}" for value in (*few, again))
        ratio = times["full"] / times["one"]
        print(
            f"| {name} | {width} | {base:.2g} | {cells} | {ratio:.0f}× | {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["earthquake", "fire", "rna"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, help="the folder that `density.py --save` wrote")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    print("| Data | Width | Base MMD² | 1 step | 2 | 4 | Noise floor | Speed-up | Distilling |")
    print("|---" * 9 + "|")
    for name in args.names:
        report(name, args)
