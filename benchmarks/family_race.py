"""Decoding after 512 tokens, beside llama.cpp on the same GGUF file, in turns.

Foveal runs the engine's loop. llama.cpp runs `llama-bench`, which samples nothing, with and without
flash attention; the faster counts. Compile it for the machine: packaged builds may lack AVX, and
are then far slower.
"""

import argparse
import gc
import json
import statistics
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import ratio

from foveal.engine.engine import Engine
from foveal.engine.request import Request, Usage
from foveal.engine.sampling import GenerationSettings, SamplingParams
from foveal.hf.native.export import export
from foveal.host.threads import set_threads
from foveal.loading.checkpoint import Checkpoint
from foveal.models.native import NativeModel
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.bench.machine import machine

DEPTH = 512
_NO_TEXT: Any = SimpleNamespace(decode=lambda ids, **_: "")  # Random models have no vocabulary.


def engine_for(name: str) -> Engine:
    loaded = export(Checkpoint(name).model("int8", DEFAULT_THRESHOLD))
    model = NativeModel(*loaded, name=name, threshold=DEFAULT_THRESHOLD, fingerprint=str)
    return Engine(model, _NO_TEXT, GenerationSettings(), None)


def foveal_rate(engine: Engine, tokens: int) -> float:
    usage, prompt = Usage(), [2 + 7 * n % 101 for n in range(DEPTH)]
    list(engine.stream(Request([prompt], SamplingParams(temperature=0), tokens + 1), usage))
    return (usage.completion_tokens - 1) / (usage.last_token_time - usage.first_token_time)


def llama_cpp_rate(folder: Path, file: str, tokens: int, threads: int) -> float:
    flags = f"-p 0 -n {tokens} -d {DEPTH} -t {threads} -fa 0,1 -r 1 -o json".split()
    command = [folder / "llama-bench", "-m", file, *flags]
    report = subprocess.run(command, capture_output=True, check=True).stdout
    return max(float(run["avg_ts"]) for run in json.loads(report))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder of llama-bench")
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
        peer: list[float] = []
        ours: list[list[float]] = [[] for _ in engines]
        for _ in range(args.rounds):
            for engine, rates in zip(engines, ours, strict=True):
                rates.append(foveal_rate(engine, args.tokens))
            peer.append(llama_cpp_rate(args.llama_cpp, names[0], args.tokens, args.threads))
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
