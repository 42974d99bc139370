"""A model, not a measurement, of the speed-up on more cores than this machine has.

The engine cuts its work for N threads, and one thread runs and times every task and all that lies
between regions, Python included. The tasks are then dealt to N imaginary cores, as the pool deals
them. Memory, caches and clocks are taken to keep up, so a real machine gains less: above all,
decoding stops at its memory's bandwidth.
"""

import argparse
import heapq
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from common import GRANITE

from foveal.engine.tokens import CHUNK_TOKENS
from foveal.host.native import lib
from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.engine_runner import EngineRunner
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import sample_ids

# Assumed: to wake a region's threads and collect them, and to pass the claim word between cores.
REGION_SECONDS, CLAIM_SECONDS = 2e-6, 5e-8
STEPS = 8

Trace = list[list[float]]  # The seconds of each region's tasks. Serial work is a region of one.


def region_seconds(tasks: list[float], cores: int) -> float:
    if len(tasks) == 1:
        return tasks[0]
    free, claimed = [0.0] * cores, 0.0
    for task in tasks:
        claimed = max(claimed, free[0]) + CLAIM_SECONDS
        heapq.heapreplace(free, claimed + task)
    return REGION_SECONDS + max(free)


def traced(prepare: Callable[[], object], work: Callable[[], object], rounds: int) -> Trace:
    """Each task's least time, which leaves out the moments when its core was taken."""
    traces = []
    for _ in range(rounds):
        lib.start_trace()  # So that this, too, starts no threads.
        prepare()
        lib.start_trace()
        work()
        traces.append(lib.stop_trace()[1:])  # Setting up a request is no part of its steps.
    return [np.min(region, 0).tolist() for region in zip(*traces, strict=True)]


def report(phase: str, cores: int, trace: Trace, alone: float, steps: int) -> None:
    regions = [tasks for tasks in trace if len(tasks) > 1]
    serial = sum(tasks[0] for tasks in trace if len(tasks) == 1)
    total = sum(region_seconds(tasks, cores) for tasks in trace)
    lost = Counter[int]()
    for tasks in trace:
        lost[len(tasks)] += region_seconds(tasks, cores) - sum(tasks) / cores
    worst = ", ".join(f"{count}: {seconds / total:.0%}" for count, seconds in lost.most_common(4))
    print(
        f"{phase} on {cores}: {alone / total:.1f} times one core; {len(regions) / steps:.0f} "
        f"regions and {sum(map(len, regions)) / steps:.0f} tasks a step, {serial / alone:.2%} "
        f"serial; idle, by a region's tasks: {worst}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=4096, help="the last chunk is timed")
    parser.add_argument("--cores", type=int, nargs="+", default=[8, 16, 64])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    ids = sample_ids(open_model(args.model, DEFAULT_WEIGHTS), args.tokens)[: args.tokens]
    harness = EngineRunner(
        args.model, set_threads(None), DEFAULT_WEIGHTS, DEFAULT_THRESHOLD
    ).harness
    read_all = partial(harness.prefill, ids)
    phases = {
        "prefill": (partial(harness.prefill, ids[:-CHUNK_TOKENS]), read_all, 1),
        "decoding": (read_all, partial(harness.decode, [*ids, ids[0]], STEPS), STEPS),
    }
    read_all()
    print(f"{args.model}, modelled from {machine()}")
    for phase, (prepare, work, steps) in phases.items():
        set_threads(2)  # The coarsest cut that has regions.
        alone = sum(map(sum, traced(prepare, work, args.rounds)))
        for cores in args.cores:
            set_threads(cores)
            report(phase, cores, traced(prepare, work, args.rounds), alone, steps)


if __name__ == "__main__":
    main()
