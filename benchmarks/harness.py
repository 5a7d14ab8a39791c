"""Timing and simulated data that the benchmarks share."""

import gc
import time
import tracemalloc

import numpy as np
import pandas as pd


def seconds(work, budget=0.7):
    """The best of as many runs as fit the budget, and of at least two: the first warms caches and JITs."""
    times = []
    while len(times) < 2 or (sum(times) < budget and len(times) < 300):
        if not times or times[-1] > 0.2:
            gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def race(label, ours, peers, target):
    """Print our time beside the fastest peer's. A peer is a function to time, or its seconds."""
    own = seconds(ours)
    times = {name: seconds(peer) if callable(peer) else peer for name, peer in peers.items()}
    peer = min(times, key=times.get)
    ratio = times[peer] / own
    row(
        label,
        f"{own:.4f} s",
        f"{peer} {times[peer]:.4f} s",
        f"{ratio:.1f}x faster",
        f"{target}x",
        ratio >= target,
    )


def cost(label, work, base_name, base, most=None):
    """Print what one call costs in units of another."""
    own, unit = seconds(work), seconds(base)
    target, met = (f"at most {most}x", own / unit <= most) if most else ("", True)
    row(label, f"{own:.4f} s", f"{base_name} {unit:.4f} s", f"{own / unit:.1f}x the cost", target, met)


def row(label, ours, beside, ratio, target, met):
    print(f"| {label} | {ours} | {beside} | {ratio} | {target}{'' if met else ', **missed**'} |", flush=True)


def users(n, covariates=5, seed=0):
    rng = np.random.default_rng(seed)
    columns = {f"x{j}": rng.normal(10, 3, n) for j in range(covariates)}
    t = rng.integers(0, 2, n)
    y = sum(list(columns.values())[:5]) * 0.4 + t * (0.1 + 0.05 * columns["x0"]) + rng.normal(0, 3, n)
    return pd.DataFrame({**columns, "t": t, "y": y})
