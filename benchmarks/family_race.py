"""Decoding after 512 tokens, beside llama.cpp on the same GGUF file, in turns.

Foveal runs the engine's loop. llama.cpp runs with and without flash attention, and the faster
counts. Compile it for the machine: packaged builds may lack AVX, and are then far slower.
"""

import argparse
import gc
import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import ratio
from peers import LLAMA_CPP, PeerRunner, llama_cpp_runner

from foveal.engine.engine import Engine
from foveal.engine.request import Request, Usage
from foveal.engine.sampling import GenerationSettings, SamplingParams
from foveal.hf.native.export import export
from foveal.host.threads import set_threads
from foveal.loading.checkpoint import Checkpoint
from foveal.models.native import NativeModel
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.bench.machine import machine

PROMPT = [2 + 7 * n % 101 for n in range(512)]
_NO_TEXT: Any = SimpleNamespace(decode=lambda ids, **_: "")  # Random models have no vocabulary.


def engine_for(name: str) -> Engine:
    loaded = export(Checkpoint(name).model("int8", DEFAULT_THRESHOLD))
    model = NativeModel(*loaded, name=name, threshold=DEFAULT_THRESHOLD, fingerprint=str)
    return Engine(model, _NO_TEXT, GenerationSettings(), None)


def foveal_rate(engine: Engine, tokens: int) -> float:
    usage = Usage()
    list(engine.stream(Request([PROMPT], SamplingParams(temperature=0), tokens + 1), usage))
    return (usage.completion_tokens - 1) / (usage.last_token_time - usage.first_token_time)


def llama_cpp_rate(runner: PeerRunner, tokens: int) -> float:
    runner.forget()
    runner.prefill(PROMPT[:-1])
    return 1 / runner.decode(PROMPT[-1], tokens + 1).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="its source, built in `build`")
    parser.add_argument(
        "files", nargs="+", help="each FILE.gguf, or FILE.gguf=CHECKPOINT to add int8"
    )
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)

    print(machine())
    for entry in args.files:
        names = entry.split("=")
        engines = [engine_for(name) for name in names]
        setup = LLAMA_CPP, args.llama_cpp, names[0], len(PROMPT) + args.tokens, args.threads
        runners = [llama_cpp_runner(*setup, f"flash={flash}") for flash in (0, 1)]
        peer: list[float] = []
        ours: list[list[float]] = [[] for _ in engines]
        for _ in range(args.rounds):
            for engine, rates in zip(engines, ours, strict=True):
                rates.append(foveal_rate(engine, args.tokens))
            peer.append(max(llama_cpp_rate(runner, args.tokens) for runner in runners))
        for runner in runners:
            runner.close()
        for name, rates in zip(names, ours, strict=True):
            print(
                f"{Path(name).name}: {statistics.median(rates):.1f} tokens a second, llama.cpp "
                f"{statistics.median(peer):.1f}, ratio {ratio(rates, peer)}",
                flush=True,
            )
        del engines, engine
        gc.collect()


if __name__ == "__main__":
    main()
