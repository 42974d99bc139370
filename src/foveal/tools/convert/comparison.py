"""What a conversion gained and lost, with each model run as `foveal ask` runs it."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import and_

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from foveal.convert.converted import Recipe
from foveal.engine.sampling import GenerationSettings
from foveal.hf.enable import disable, enable
from foveal.hf.engine.generation import settings_of
from foveal.hf.engine.model import TransformersModel
from foveal.hf.native.config import head_size
from foveal.hf.native.export import why_not_native
from foveal.hf.stop_tokens import complete_stop_tokens
from foveal.loading.checkpoint import Checkpoint
from foveal.loading.cold_start import native_over
from foveal.loading.opened import open_model
from foveal.loading.weights import make_fast
from foveal.models.base import Model
from foveal.models.converted import ConvertedLayer
from foveal.progress import Step
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.convert.facts import REPORT, make_trials, recall
from foveal.tools.convert.run import Conversion
from foveal.tools.harness import Harness

PASSAGES = 4
_DECODE_TOKENS = 12
_LOST_RECALL = 0.9  # Of as many facts as the original finds.
_TIE = 0.005  # About what int8 rounding alone moves perplexity by.


@dataclass(frozen=True)
class Figures:
    perplexity: float
    needles_found: int
    needles_shared: int  # Those of them that the original finds too.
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
        else:
            lines.append(self._recall)
        return lines

    @property
    def _recall(self) -> str:
        before, after = self.before, self.after
        line = (
            f"It finds {after.needles_shared} of the {before.needles_found} facts that the "
            f"original finds and {after.needles_found - after.needles_shared} others, with "
            f"{after.cache_bytes / before.cache_bytes:.0%} of its cache."
        )
        if after.needles_found < _LOST_RECALL * before.needles_found:
            line += " It has lost recall; a larger --keep may restore it."
        return line


def compare(conversion: Conversion) -> Comparison:
    """Measures on held-out text. It holds one model at a time."""
    source, recipe, corpus = conversion.source, conversion.recipe, conversion.corpus
    tokens, weights = conversion.measuring.tokens, conversion.measuring.weights
    original = open_model(source.name, weights)
    passages = corpus.test_passages(min(tokens, original.context_length or tokens))[:PASSAGES]
    trials = make_trials(original, corpus.held_out.tolist(), tokens, REPORT)
    context, recalls = trials[0].context, []

    def measure(name: str, harness: Harness) -> Figures:
        with Step(f"Scoring {name}", passages.numel(), "tokens") as scoring:
            score = perplexity(harness, passages, scoring.update)
        with Step(f"Timing {name}"):
            harness.engine.pool.clear()
            start = time.perf_counter()
            harness.prefill(context)
            seconds, size = time.perf_counter() - start, _held_bytes(harness)
            step = harness.decode([*context, context[-1]], _DECODE_TOKENS).seconds
            recalls.append(found := recall(harness, trials))
        del harness
        gc.collect()
        shared = sum(map(and_, recalls[0], found))
        return Figures(score, sum(found), shared, size, len(context) / seconds, 1 / step)

    before = measure("the original", Harness(original, *original.load(DEFAULT_THRESHOLD)))
    result = open_model(str(conversion.folder), weights)
    after = measure("the converted model", Harness(result, *result.load(DEFAULT_THRESHOLD)))
    window, control = _control(source, recipe, weights, after.cache_bytes)
    return Comparison(
        passages=len(passages),
        passage_tokens=passages.shape[1],
        context_tokens=len(context),
        needles=len(recalls[0]),
        reach=recipe.window + recipe.sinks,
        control_window=window,
        before=before,
        after=after,
        control=measure("the control", Harness(original, *control)),
    )


def _held_bytes(harness: Harness) -> int:
    """Without spare pages and snapshots, which depend on how the text was read."""
    with harness.sequence() as sequence:
        return sum(x.nbytes for x in sequence.cache.export(0, len(sequence.cache)).values())


def _control(
    source: Checkpoint, recipe: Recipe, weights: str, size: int
) -> tuple[int, tuple[Model, GenerationSettings]]:
    """The narrowest plain window whose cache, without the current token, has `size` bytes."""
    module = enable(make_fast(source.plain_model(), weights, source.tokenizer()))
    complete_stop_tokens(module, source.tokenizer())
    config, is_native = source.config, not why_not_native(module)
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * head_size(config)
    window = max(math.ceil(size / (numbers * (2 if is_native else 4))) - recipe.sinks, 0) + 1
    if recipe.form == "orthros":  # It keeps every key, so that would be the original.
        window = recipe.window
    if not is_native:
        module = enable(Recipe("local", window, recipe.sinks).apply(disable(module)))
        return window, (TransformersModel(module), settings_of(module))
    layer = ConvertedLayer(kind="softmax", window=window, first_tokens=recipe.sinks)
    model = native_over(module, source.name, DEFAULT_THRESHOLD, None, None)
    return window, (model.with_layers([layer] * config.num_hidden_layers), settings_of(module))


def perplexity(harness: Harness, passages: Tensor, update: Callable[[int], None]) -> float:
    losses = []
    for number, ids in enumerate(passages):
        for start, logits in harness.logits(ids[:-1].tolist()):
            stop = start + len(logits)
            targets = ids[1:][start:stop]
            losses.append(cross_entropy(torch.from_numpy(logits), targets, reduction="none"))
            update(number * len(ids) + stop)
    return float(torch.cat(losses).double().mean().exp())
