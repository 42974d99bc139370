"""Finds the layers that retrieve distant facts, so that a conversion can leave them as they are."""

import warnings
from bisect import bisect_left
from collections.abc import Collection, Sequence
from itertools import cycle
from operator import and_

import numpy as np

from foveal.errors import FovealError
from foveal.loading.opened import OpenedModel
from foveal.models.base import Floats, Span
from foveal.models.converted import ConvertedLayer
from foveal.models.native import NativeModel
from foveal.progress import Step
from foveal.settings import DEFAULT_THRESHOLD
from foveal.tools.convert.facts import COUNTING, RANKING, Trial, make_trials, recall
from foveal.tools.harness import Harness

_ENOUGH = 0.9  # Of the very facts that the original finds. Others do not make up for them.
_DROPPED = 4  # Each round of the ranking drops one layer in so many.


class Windows:
    """The original, with untrained windows in all layers but some. All share its weights."""

    def __init__(self, opened: OpenedModel, window: int, sinks: int) -> None:
        self.opened = opened
        self._model, self._settings = opened.load(DEFAULT_THRESHOLD)
        self.is_native = isinstance(self._model, NativeModel)  # If not, it is of no use.
        self._local = ConvertedLayer(kind="softmax", window=window, first_tokens=sinks)

    def model(self, kept: Collection[int]) -> NativeModel:
        assert isinstance(self._model, NativeModel)
        whole = ConvertedLayer(kind="softmax", window=None, first_tokens=0)
        layers = range(self.opened.num_layers)
        return self._model.with_layers([whole if n in kept else self._local for n in layers])

    def harness(self, kept: Collection[int]) -> Harness:
        return Harness(self.opened, self.model(kept), self._settings)


class Chooser:
    """Measures on facts that it plants in the text `ids`, in contexts of `tokens`."""

    def __init__(self, windows: Windows, ids: Sequence[int], tokens: int) -> None:
        self._windows, self._layers = windows, range(windows.opened.num_layers)
        self._ranking_trials = make_trials(windows.opened, ids, tokens, RANKING)
        # A ranking suits its own facts and their wording, so those would ask for too few layers.
        self._counting_trials = make_trials(windows.opened, ids, tokens, COUNTING)

    def choose(self, count: int | None) -> list[int]:
        """The `count` layers that matter most, or else the fewest that keep recall."""
        if not self._windows.is_native:
            if count is not None:
                raise FovealError("--keep needs a model that runs natively; give --keep 0")
            warnings.warn("keeping no layer, as the model does not run natively", stacklevel=1)
            return []
        if count is not None:
            return sorted(self.ranking()[:count])
        if not any(original := self._found(self._layers)):
            warnings.warn("keeping no layer, as the model finds no planted fact", stacklevel=1)
            return []
        ranking = self.ranking()

        def is_enough(count: int) -> bool:
            shared = map(and_, self._found(ranking[:count]), original)
            return bool(sum(shared) >= _ENOUGH * sum(original))

        return sorted(ranking[: bisect_left(self._layers[:-1], True, key=is_enough)])

    def _found(self, kept: Collection[int]) -> list[bool]:
        with Step(f"Trying {len(kept)} layers with the index"):
            return recall(self._windows.harness(kept), self._counting_trials)

    def ranking(self) -> list[int]:
        """All layers, from the most needed. Layers stand in for each other, so it goes in rounds.

        To be quick, only the questions and answers pass through windows: the text is read once.
        """
        kept, trials = list(self._layers), cycle(self._ranking_trials)
        dropped: list[int] = []
        harness = self._windows.harness(self._layers)
        with Step("Ranking the layers", _ranking_passes(len(kept)), "passes") as step:
            while len(kept) > 1:
                harness.prefill((trial := next(trials)).context)
                targets, losses = self._targets(harness, trial), {}
                for layer in kept:
                    predictions = self._predictions(harness, trial, set(kept) - {layer})
                    losses[layer] = -(targets * predictions).sum(dtype=np.float64)
                    step.advance()
                kept.sort(key=losses.__getitem__, reverse=True)
                left = _left_of(len(kept))
                kept, dropped = kept[:left], kept[left:] + dropped
        return kept + dropped

    def _targets(self, harness: Harness, trial: Trial) -> Floats:
        """As in distillation: the original's distributions, and as much on the right tokens."""
        targets: Floats = np.exp(self._predictions(harness, trial, self._layers))
        right = [token for answer in self._answers(trial) for token in answer]
        targets[range(len(right)), right] += 1
        return targets

    def _predictions(self, harness: Harness, trial: Trial, kept: Collection[int]) -> Floats:
        """Log-probabilities, [tokens, vocab_size], along each of the answers."""
        model, rows = self._windows.model(kept), []
        with harness.sequence() as sequence:
            for answer, needle in zip(self._answers(trial), trial.needles, strict=True):
                tokens = [*needle.prompt[len(trial.context) :], *answer[:-1]]
                rows.append(model.forward([Span(tokens, sequence.cache, len(answer))]))
                sequence.cache.truncate(len(trial.context))
        logits: Floats = np.concatenate(rows)
        logits -= logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        return logits

    def _answers(self, trial: Trial) -> list[list[int]]:
        return [self._windows.opened.tokenizer.encode(fact.statement) for fact in trial.facts]


def _left_of(count: int) -> int:
    return count - max(count // _DROPPED, 1)


def _ranking_passes(count: int) -> int:
    return count + _ranking_passes(_left_of(count)) if count > 1 else 0
