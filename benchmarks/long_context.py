"""Decoding time as a context grows to 32K tokens, and then the needle test on the same cache."""

import argparse
import statistics
from functools import partial

from common import GRANITE, reference_document, seconds

from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import DECODE_ROUNDS, DECODE_TOKENS
from foveal.tools.check.needles import is_found, plant
from foveal.tools.harness import Harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rounds", type=int, default=DECODE_ROUNDS)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    set_threads(args.threads)
    opened = open_model(args.model, DEFAULT_WEIGHTS)
    ids, needles = plant(opened.tokenizer, reference_document(args.model, args.tokens))
    harnesses = {t: Harness(opened, *opened.load(t)) for t in (DEFAULT_THRESHOLD, 0)}
    prefill = dict.fromkeys(harnesses, 0.0)
    print(f"{args.model}; {machine()}\nthreshold  tokens  prefill s  decode ms")
    for length in (len(ids) // 8, len(ids) // 4, len(ids) // 2, len(ids)):
        for threshold, harness in harnesses.items():
            prefill[threshold] += seconds(partial(harness.prefill, ids[:length]))
        prompt = [*ids[:length], ids[0]]
        rounds = [
            [harness.decode(prompt, DECODE_TOKENS).seconds for harness in harnesses.values()]
            for _ in range(args.rounds)
        ]
        for threshold, times in zip(harnesses, zip(*rounds, strict=True), strict=True):
            decode = statistics.median(times) * 1e3
            print(f"{threshold:9} {length:7} {prefill[threshold]:10.1f} {decode:10.1f}", flush=True)
    for threshold, harness in harnesses.items():
        found = [needle.depth for needle in needles if is_found(harness, needle)]
        print(f"threshold {threshold}: {len(found)} of {len(needles)} facts, at depths {found}")


if __name__ == "__main__":
    main()
