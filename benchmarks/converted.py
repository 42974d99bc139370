"""Time and memory against context length, for a model and folders that `foveal convert` wrote.

Each runs on the engine, as under `foveal ask`, in a process of its own, and they take turns.
"""

import argparse

from common import SMOL

from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import Lineup, race, sample_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--model", default=SMOL, help="the original")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096, 8176])
    args = parser.parse_args()
    entrants = {
        name: Lineup(name, DEFAULT_WEIGHTS, DEFAULT_THRESHOLD).entrant("foveal")
        for name in (args.model, *args.folders)
    }
    ids = sample_ids(open_model(args.model, DEFAULT_WEIGHTS), max(args.lengths))
    print(f"{machine()}\n tokens  prefill s  decode ms  cache MB  peak MB")
    for t in race(entrants, ids, args.lengths):
        cache = (t.cache_bytes_per_token or 0) * t.tokens
        print(
            f"{t.tokens:7}{t.prefill_seconds:11.1f}{t.decode_seconds * 1e3:11.1f}"
            f"{cache / 1e6:10.2f}{t.peak_memory / 1e6:9.0f}  {t.engine}",
            flush=True,
        )


if __name__ == "__main__":
    main()
