"""Engines and sequences around test models."""

from types import SimpleNamespace

import torch

from foveal.engine.engine import Engine
from foveal.engine.request import Request
from foveal.engine.sequence import SequenceState
from foveal.hf.engine.generation import settings_of
from foveal.hf.engine.model import TransformersModel

NUMBERS = SimpleNamespace(decode=lambda ids, **_: "".join(f"{token} " for token in ids))


def engine_of(module, **options):
    """For an enabled transformers model. Each token's text is its number."""
    return Engine(TransformersModel(module), NUMBERS, settings_of(module), None, **options)


def new_tokens(engine, prompt, max_new_tokens, temperature=0.0, usage=None, **options):
    sampling = engine.settings.sampling(prompt, max_new_tokens, temperature, seed=3)
    deltas = engine.stream(Request([prompt], sampling, max_new_tokens, **options), usage)
    return [token for delta in deltas for token in delta.tokens]


def before_forward(model, function):
    """Calls `function` with the spans of each of a `Model`'s passes from now on."""
    forward = model.forward

    def watched(spans):
        function(spans)
        return forward(spans)

    model.forward = watched


def watch_tokens(model):
    """A list that gains each token that passes through a `Model` from now on."""
    seen = []
    before_forward(model, lambda spans: seen.extend(t for span in spans for t in span.tokens))
    return seen


class SoloSequence(SequenceState):
    """Runs its own spans, and counts their tokens."""

    computed = 0

    def prefill(self, ids, branch_point=None):
        """Yields the cache's length at the start and after each chunk."""
        self.set_prompt(ids, branch_point)
        yield len(self.ids)
        while not self.is_prefilled:
            self.catch_up()
            if not self.is_prefilled:
                self._run(self.prefill_span())
            yield len(self.ids)

    def step(self, *tokens):
        """Returns the logits after each of the tokens."""
        return torch.from_numpy(self._run(self.decode_span(tokens, len(tokens))))

    def _run(self, span):
        logits = self._model.forward([span])
        self.commit(span)
        self.computed += len(span.tokens)
        return logits
