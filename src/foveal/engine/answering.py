"""Answering a prompt, and measuring what that took."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from foveal.engine.reading import continue_from, prefill
from foveal.hf.cache import Cache
from foveal.hf.model import status

_COLDEST = 1e-6  # Sampling below this is greedy in all but its overflows.


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    new_tokens: int
    prefill_seconds: float  # Until the first new token.
    decode_seconds: float  # For the new tokens after the first.
    exact_fraction: float

    @property
    def prefill_speed(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @property
    def decode_speed(self) -> float | None:
        return (self.new_tokens - 1) / self.decode_seconds if self.new_tokens > 1 else None


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text = on_text
        self.pieces: list[str] = []
        self.times: list[float] = []

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.pieces.append(text)
            self.on_text(text)


def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: Sequence[int],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    on_chunk: Callable[[int], None] = lambda done: None,
    on_text: Callable[[str], None] = lambda text: None,
) -> Answer:
    """Reads `prompt` with an enabled model and continues it, reporting progress and text."""
    start = time.perf_counter()
    cache = Cache(model)
    prefill(model, prompt[:-1], cache, on_chunk)  # `generate` needs one token of its own.
    sampling = {"temperature": temperature} if temperature > _COLDEST else {}
    streamer = _Streamer(tokenizer, on_text)
    new = continue_from(
        model,
        prompt,
        cache,
        max_new_tokens=max_new_tokens,
        do_sample=bool(sampling),
        streamer=streamer,
        **sampling,
    )
    stops = model.generation_config.eos_token_id
    stopped = new[-1] in (stops if isinstance(stops, list) else [stops])
    share = status(model).exact_fraction
    return Answer(
        text="".join(streamer.pieces),
        finish_reason="stop" if stopped else "length",
        prompt_tokens=len(prompt),
        new_tokens=len(streamer.times),
        prefill_seconds=streamer.times[0] - start,
        decode_seconds=streamer.times[-1] - streamer.times[0],
        exact_fraction=1.0 if share is None else share,
    )
