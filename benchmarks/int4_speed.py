"""Prefill and decoding with int4 against rot8, through the engine. The two take turns."""

import argparse

from common import GRANITE, ratio

from foveal.cli.bench import print_timings
from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import Lineup, race, sample_ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)

    ids = sample_ids(open_model(args.model, "rot8"), args.tokens)
    entrants = {
        weights: Lineup(args.model, weights, DEFAULT_THRESHOLD).entrant("foveal")
        for weights in ("rot8", "int4")
    }
    timings = [x for _ in range(args.rounds) for x in race(entrants, ids, [args.tokens])]
    print_timings(f"{args.model}\n{machine()}", timings)
    for phase in ("prefill", "decode"):
        seconds = [getattr(timing, f"{phase}_seconds") for timing in timings]
        print(f"{phase} speed of int4 over rot8: {ratio(seconds[::2], seconds[1::2])}")


if __name__ == "__main__":
    main()
