"""A timer that runs rivals in turns, so that a change in the machine's speed hits all alike."""

import time
from collections.abc import Callable


def seconds_per_call(call: Callable[[], object], calls: int = 1) -> float:
    """The mean time of `calls` calls in a row."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def take_turns(
    rivals: dict[str, Callable[[], object]], seconds: float = 0.05, rounds: int = 7
) -> dict[str, float]:
    """Each rival's best time for one call, after a warm-up.

    A rival gets about `seconds` in all, over `rounds` turns. A slow one takes fewer, down to one.
    """
    best = {name: seconds_per_call(call) for name, call in rivals.items()}
    for turn in range(rounds):
        for name, call in rivals.items():
            if turn * best[name] < 2 * seconds or (turn < 3 and best[name] < 10 * seconds):
                calls = max(1, int(seconds / rounds / best[name]))
                best[name] = min(best[name], seconds_per_call(call, calls))
    return best


def readable(seconds: float) -> str:
    """A duration to three digits, with its unit."""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
