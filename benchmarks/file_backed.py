"""A cache under a memory budget against one in memory, on a real text from the prefix store.

The first run prefills the text into a store under build/, which takes minutes. Decoding is fed the
text's own continuation, since a model that repeated itself would flatter the working set.
"""

import argparse
import ctypes
import gc
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from common import FOLDER, GRANITE, drop_from_page_cache, seconds

from foveal.engine.sample import reference_text
from foveal.engine.sequence import SequenceState
from foveal.engine.store.folder import Folder, size_limit
from foveal.engine.store.prefixes import PrefixStore
from foveal.engine.tokens import CHUNK_TOKENS
from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.models.base import Floats
from foveal.models.native import NativeModel
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine

STORE = FOLDER / "store"
ROUND, COLD_TOKENS = 16, 24


class Forced:
    """One of the engine's sequences, which is given its tokens and samples none."""

    def __init__(self, model: NativeModel, store: PrefixStore | None) -> None:
        self.model, self.sequence = model, SequenceState(model, store)

    def prefill(self, ids: Sequence[int]) -> int:
        """Returns how many of the tokens were computed."""
        self.sequence.set_prompt(ids)
        restored = len(self.sequence.ids)
        while not self.sequence.is_prefilled:
            self.model.forward([span := self.sequence.prefill_span()])
            self.sequence.commit(span)
        return len(ids) - restored

    def decode(self, ids: Sequence[int], count: int) -> tuple[float, Floats]:
        """Adds the next `count` of `ids`. Returns the seconds a token, and the last logits."""
        start, first = time.perf_counter(), len(self.sequence.ids)
        for token in ids[first : first + count]:
            logits = self.model.forward([span := self.sequence.decode_span([token], 1)])
            self.sequence.commit(span)
        return (time.perf_counter() - start) / count, logits

    def traffic(self) -> np.ndarray:
        """The bytes read from files, and how many picked rows were in memory and were not."""
        layers = range(self.model.config["num_hidden_layers"])
        counts = (self.sequence.cache.index(layer).paged.traffic for layer in layers)
        return np.sum([(each.bytes_read, each.held, each.missed) for each in counts], axis=0)


def resident() -> int:
    """The process's own memory, and any mapped pages of the store's files."""
    own = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
    return own + sum(
        m.rss for m in psutil.Process().memory_maps() if str(STORE.resolve()) in m.path
    )


def warm(files: list[Path]) -> None:
    for file in files:
        with file.open("rb") as opened:
            while opened.read(1 << 16):
                pass


def opened(name: str, ids: Sequence[int], memory: int | None) -> tuple[Forced, int]:
    """A sequence that holds `ids`, and the memory in use before, with the model warmed up."""
    model, _ = open_model(name, DEFAULT_WEIGHTS).load(DEFAULT_THRESHOLD, memory, STORE)
    if not isinstance(model, NativeModel):
        raise SystemExit("this needs a model of a native family")
    store = PrefixStore(Folder(STORE), size_limit(), model)
    Forced(model, None).prefill(ids[:8])
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the cache could hide in what loading left free.
    forced, before, start = Forced(model, store), resident(), time.perf_counter()
    computed, took = forced.prefill(ids), time.perf_counter() - start
    summary = f"{computed} tokens computed, and the rest restored, in {took:.1f} s"
    print(f"budget {memory}: {summary}", flush=True)
    return forced, before


def fill(model: str, ids: Sequence[int], memory: int, threads: int) -> None:
    set_threads(threads)
    opened(model, ids, memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--share", type=float, default=0.38, help="of the 16-bit cache")
    parser.add_argument("--rounds", type=int, default=16, help=f"of {ROUND} tokens")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)
    source = open_model(args.model, DEFAULT_WEIGHTS)
    ids = source.tokenizer.encode_in_full(reference_text(), add_special=True).ids
    config = source.load(DEFAULT_THRESHOLD)[0].config
    row = 4 * sum(a * b for a, b in zip(config["head_dims"], config["kv_heads"], strict=True))
    whole, text = row * args.tokens, ids[: args.tokens]
    budget = int(args.share * whole)
    # In another process, so that this one's memory is that of opening.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(fill, args.model, text, budget, args.threads).result()
    paged, before = opened(args.model, text, budget)

    print(f"{args.model}, {args.tokens} tokens, {whole / 1e6:.0f} MB in 16 bits; {machine()}")
    files, peak = list(STORE.rglob("*.safetensors")), 0
    warm(files)
    for _ in range(2 * args.rounds):
        paged.decode(ids, ROUND)
        peak = max(peak, resident() - before)
    print(f"resident while decoding: at most {peak / whole:.1%} of the 16-bit cache")

    paged.sequence.truncate(0)
    paged.prefill(text)  # Anew, so that the working set knows nothing of the continuation.
    plain, _ = opened(args.model, text, None)
    warm(files)
    start, rounds = paged.traffic(), []
    for _ in range(args.rounds):
        (ours, logits), (theirs, expected) = (x.decode(ids, ROUND) for x in (paged, plain))
        assert np.array_equal(logits, expected), "the outputs differ"
        rounds.append((ours, theirs))
    ours, theirs = map(statistics.fmean, zip(*rounds, strict=True))
    ratios = [b / a for a, b in rounds]
    print(
        f"warm decode {ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms: {theirs / ours:.2f}x "
        f"(rounds from {min(ratios):.2f} to {max(ratios):.2f}); logits identical"
    )
    bytes_read, held, missed = paged.traffic() - start
    print(
        f"{bytes_read / (ROUND * args.rounds) / 1e6:.2f} MB read a token; "
        f"{held / (held + missed):.1%} of picked rows were in memory"
    )

    cold, disk = [], psutil.Process().io_counters()
    for _ in range(COLD_TOKENS):
        drop_from_page_cache(files)
        cold.append(paged.decode(ids, 1)[0])
    disk = (psutil.Process().io_counters().read_bytes - disk.read_bytes) / COLD_TOKENS
    print(
        f"page cache dropped before every token: {statistics.fmean(cold) * 1e3:.0f} ms, "
        f"{theirs / statistics.fmean(cold):.2f}x; {disk / 1e6:.1f} MB from disk a token"
    )

    warm(files)
    totals = [0.0, 0.0]
    for eighth in (7, 5, 3, 1):  # The middle of each quarter stands for it.
        at = args.tokens * eighth // 8 // CHUNK_TOKENS * CHUNK_TOKENS
        for i, forced in enumerate((paged, plain)):
            forced.sequence._store = None
            forced.prefill(ids[:at])
            totals[i] += seconds(partial(forced.prefill, ids[: at + CHUNK_TOKENS]))
    ours, theirs = (4 * CHUNK_TOKENS / total for total in totals)
    print(f"warm prefill {ours:.0f} tokens a second against {theirs:.0f}: {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
