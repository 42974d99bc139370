"""Times engines against context length. They take turns, so a slow moment falls on all alike."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np

from foveal.engine.sample import reference_text
from foveal.engine.tokens import CHUNK_TOKENS
from foveal.errors import FovealError
from foveal.host.dtypes import Array
from foveal.host.memory import allocate
from foveal.host.threads import thread_count
from foveal.loading.opened import OpenedModel, open_model
from foveal.models.native import NativeModel
from foveal.progress import Step
from foveal.tools.bench.engine_runner import EngineRunner
from foveal.tools.bench.workers import Runner, Worker
from foveal.tools.harness import Decoding

DECODE_TOKENS = 12
DECODE_ROUNDS = 5
_BANDWIDTH_BYTES = 512 << 20  # Beyond most last-level caches.

Entrants = dict[str, Callable[[], Runner]]


@dataclass(frozen=True)
class Timing:
    engine: str
    tokens: int
    prefill_seconds: float
    decode_seconds: float  # For each token.
    peak_memory: int  # Beyond the Python imports.
    cache_bytes_per_token: float | None
    bytes_read_per_token: float | None
    bandwidth: float  # Of a bare read between the rounds of decoding, in bytes a second.

    @property
    def bandwidth_share(self) -> float | None:
        if self.bytes_read_per_token is None:
            return None
        return self.bytes_read_per_token / self.decode_seconds / self.bandwidth


class Lineup:
    """One model's contestants.

    Making it loads the model once, so that no contestant's time or memory includes preparing it.
    """

    def __init__(self, name: str, weights: str, threshold: float) -> None:
        self._name, self._weights, self._threshold = name, weights, threshold
        model, _ = open_model(name, weights).load(threshold)
        self._is_native = isinstance(model, NativeModel)
        self._long_rope_from = model.traits.long_rope_from or 0

    def entrant(self, engine: str) -> Callable[[], Runner]:
        """`engine` is "foveal", "dense", "transformers", or "generate" on `foveal.load`'s model."""
        setup = self._name, thread_count()
        settings = self._weights, 0 if engine == "dense" else self._threshold
        if self._is_native and engine in ("foveal", "dense"):
            return partial(EngineRunner, *setup, *settings)
        from foveal.tools.bench.transformers_runners import GenerateRunner, ModulesRunner

        if engine == "transformers":
            return partial(GenerateRunner, *setup)
        return partial(GenerateRunner if engine == "generate" else ModulesRunner, *setup, *settings)

    def lengths(self, wanted: Sequence[int]) -> list[int]:
        """Moves a length past LongRoPE's switch if decoding would cross it, and so prefill anew."""
        switch = self._long_rope_from
        return [switch if n < switch <= n + DECODE_TOKENS else n for n in wanted]


def sample_ids(opened: OpenedModel, longest: int) -> list[int]:
    """Enough tokens of real text for a context of `longest`, and to decode after it."""
    window = opened.context_length
    if window is not None and longest + DECODE_TOKENS > window:
        raise FovealError(
            f"the model's window is {window} and {DECODE_TOKENS} tokens are decoded, "
            f"so --lengths can reach {window - DECODE_TOKENS}"
        )
    text = reference_text()[: 16 * longest + 1000]
    ids = opened.tokenizer.encode_in_full(text, add_special=True).ids
    ids = list(islice(cycle(ids), longest + DECODE_TOKENS))
    opened.check_prompt(ids)
    return ids


def race(
    entrants: Entrants,
    ids: Sequence[int],
    lengths: Sequence[int],
) -> Iterator[Timing]:
    """Yields every engine's timing at each length, from the shortest."""
    memory = allocate((_BANDWIDTH_BYTES,), "uint8")
    memory.fill(1)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(*entry))) for entry in entrants.items()]
        prefill: dict[Worker, float] = {}
        done = 0
        for length in sorted(set(lengths)):
            _prefill(workers, ids[:length], done, prefill)
            done = length
            rounds: dict[Worker, list[Decoding]] = {worker: [] for worker in workers}
            reads = []
            with Step(f"Decoding after {length} tokens", DECODE_ROUNDS, "rounds") as step:
                for _ in range(DECODE_ROUNDS):
                    for worker in workers:
                        token = ids[length % len(ids)]
                        rounds[worker].append(worker.call("decode", token, DECODE_TOKENS))
                    reads.append(min(_read_seconds(memory) for _ in range(3)))
                    step.advance()
            for worker in workers:
                cache = worker.call("cache_bytes")
                yield Timing(
                    engine=worker.name,
                    tokens=length,
                    prefill_seconds=prefill[worker],
                    decode_seconds=statistics.median(turn.seconds for turn in rounds[worker]),
                    peak_memory=worker.peak_memory(),
                    cache_bytes_per_token=cache and cache / length,
                    bytes_read_per_token=rounds[worker][0].bytes_read,
                    bandwidth=_BANDWIDTH_BYTES / statistics.median(reads),
                )


def _prefill(
    workers: Sequence[Worker], ids: Sequence[int], start: int, seconds: dict[Worker, float]
) -> None:
    """Takes every engine on from `start` tokens, and updates its `seconds` for all of them."""
    with Step("Prefilling", len(ids), "tokens", start, deepens=True) as step:
        while step.done < len(ids):
            done = min((step.done // CHUNK_TOKENS + 1) * CHUNK_TOKENS, len(ids))
            for worker in workers:
                if worker.is_incremental:
                    seconds[worker] = worker.call("prefill", ids[:done])
            step.update(done)
    for worker in workers:
        if not worker.is_incremental:  # One pass, which only the last length's can foretell.
            guess = seconds[worker] * len(ids) / start if start else None
            with Step(f"Prefilling {len(ids)} tokens with {worker.name}", seconds_left=guess):
                seconds[worker] = worker.call("prefill", ids)


def _read_seconds(memory: Array) -> float:
    """The time to read an array once, on all threads. NumPy's `max` keeps up with memory."""
    with ThreadPoolExecutor(thread_count()) as pool:
        start = time.perf_counter()
        list(pool.map(np.max, np.array_split(memory, thread_count())))
        return time.perf_counter() - start
