"""Random streams that depend on a seed and a position alone, and leave torch's as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def stream(device: torch.device, seed: int, *position: int) -> Iterator[None]:
    """Seed torch's generators for a while, so that users' dropout is repeatable too."""
    entropy = np.random.SeedSequence(seed % 2**64, spawn_key=position)
    state = int(entropy.generate_state(1, np.uint64)[0])
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(state)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(state)
        yield
