"""What a conversion gained and lost, with each model run as `foveal ask` runs it."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from foveal.convert.converted import Recipe
from foveal.documents.document import Document
from foveal.hf.enable import enable
from foveal.hf.engine.generation import settings_of
from foveal.hf.engine.model import TransformersModel
from foveal.hf.native.config import head_size
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.opened import open_model
from foveal.loading.weights import make_fast
from foveal.progress import Step
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.check.needles import find_all, fitted, plant
from foveal.tools.convert.run import Conversion
from foveal.tools.harness import Harness

PASSAGES = 4
_DECODE_TOKENS = 12
_TIE = 0.005  # About what int8 rounding alone moves perplexity by.


@dataclass(frozen=True)
class Figures:
    perplexity: float
    needles_found: int
    cache_bytes: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


@dataclass(frozen=True)
class Comparison:
    passages: int  # For perplexity.
    passage_tokens: int
    context_tokens: int  # For the other figures.
    needles: int
    reach: int  # The converted model's window and sinks.
    control_window: int
    before: Figures
    after: Figures
    control: Figures  # The original weights, untrained, behind a window and the same sinks.

    @property
    def verdicts(self) -> list[str]:
        """What the figures say, and what they could not test."""
        after, control = self.after.perplexity, self.control.perplexity
        rank = "beats" if after < control else "loses to"
        rank = "ties with" if math.isclose(after, control, rel_tol=_TIE) else rank
        ratio = after / self.before.perplexity
        lines = [f"Perplexity is {ratio:.2f} times the original's, and {rank} the plain window's."]
        if self.passage_tokens <= 2 * self.reach:
            lines.append(
                f"That says little: the window and sinks cover {self.reach} of a passage's "
                f"{self.passage_tokens} tokens. Give more text, or more --report-tokens."
            )
        if not self.before.needles_found:
            lines.append("Recall was not tested: the original finds none of the facts either.")
        elif self.after.needles_found < self.before.needles_found:
            lines.append("The converted model misses facts that the original finds.")
        return lines


def compare(conversion: Conversion, tokens: int, weights: str) -> Comparison:
    """Measures on held-out text, in contexts of up to `tokens`. It holds one model at a time."""
    source, recipe, corpus = conversion.source, conversion.recipe, conversion.corpus
    original = open_model(source.name, weights)
    tokenizer, context_length = original.tokenizer, original.context_length
    passages = corpus.test_passages(min(tokens, context_length or tokens))[:PASSAGES]
    text = Document("text", tokenizer.decode(corpus.held_out[:tokens].tolist()))
    context, needles = plant(tokenizer, fitted(text, tokenizer, context_length)[0])

    def measure(name: str, harness: Harness) -> Figures:
        with Step(f"Scoring {name}", passages.numel(), "tokens") as scoring:
            perplexity = _perplexity(harness, passages, scoring.update)
        with Step(f"Timing {name}"):
            harness.engine.pool.clear()
            start = time.perf_counter()
            harness.prefill(context)
            seconds, size = time.perf_counter() - start, harness.cache_bytes()
            step = harness.decode([*context, context[-1]], _DECODE_TOKENS).seconds
            found = sum(find_all(harness, needles))
        del harness
        gc.collect()
        return Figures(perplexity, found, size, len(context) / seconds, 1 / step)

    before = measure("the original", Harness(original, *original.load(DEFAULT_THRESHOLD)))
    result = open_model(str(conversion.folder), weights)
    after = measure("the converted model", Harness(result, *result.load(DEFAULT_THRESHOLD)))
    # Orthros keeps every key, so at its cache's size the control would be the original.
    window = recipe.window
    if recipe.form != "orthros":
        window = _window_of_size(source, after.cache_bytes, recipe.sinks)
    control = Recipe("window", window, recipe.sinks).apply(source.plain_model())
    control = enable(make_fast(control, weights, source.tokenizer()))
    return Comparison(
        passages=len(passages),
        passage_tokens=passages.shape[1],
        context_tokens=len(context),
        needles=len(needles),
        reach=recipe.window + recipe.sinks,
        control_window=window,
        before=before,
        after=after,
        control=measure(
            "the control", Harness(original, TransformersModel(control), settings_of(control))
        ),
    )


def _window_of_size(source: Checkpoint, size: int, sinks: int) -> int:
    """The narrowest window whose float32 cache, without the current token, has `size` bytes."""
    config = source.config
    per_token = 2 * 4 * config.num_hidden_layers * config.num_key_value_heads * head_size(config)
    return max(math.ceil(size / per_token) - sinks, 0) + 1


def _perplexity(harness: Harness, passages: Tensor, update: Callable[[int], None]) -> float:
    losses = []
    for number, ids in enumerate(passages):
        for start, logits in harness.logits(ids[:-1].tolist()):
            stop = start + len(logits)
            targets = ids[1:][start:stop]
            losses.append(cross_entropy(torch.from_numpy(logits), targets, reduction="none"))
            update(number * len(ids) + stop)
    return float(torch.cat(losses).double().mean().exp())
