"""Junction steering as a function of the engine's sampler. steering.py describes the method."""

from collections.abc import Collection, Sequence

import numpy as np

from foveal.decode.arrays import one_each
from foveal.decode.options import Steering
from foveal.models.base import Floats
from foveal.text.detokenizer import Detokenizer
from foveal.text.reader import ReplyReader
from foveal.text.reply_format import ReplyFormat
from foveal.text.tokenizer import Tokenizer


class Junctions:
    """A `LogitsFunction` for one answer. It leaves reasoning alone, and hides it from the reward.

    The sampler calls it only for tokens that stay, so drafts cost no calls of the reward.
    """

    def __init__(
        self,
        steering: Steering,
        question: str,
        prompt_tokens: int,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int],
        form: ReplyFormat | None,
    ) -> None:
        self._steering, self._question = steering, question
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._start = prompt_tokens  # Of the answer's text, as far as that is known.
        may_reason = form is not None and form.start in ("before", "inside")
        # Follows the tokens until the text begins.
        self._reader = ReplyReader(form, Detokenizer(tokenizer)) if form and may_reason else None

    def __call__(self, logits: Floats, ids: Sequence[int]) -> Floats:
        if self._is_reasoning(ids):
            return logits
        steering = self._steering
        count = min(steering.top_k, len(logits))
        tokens = np.argpartition(logits, -count)[-count:]
        tokens = tokens[logits[tokens] != -np.inf]  # A grammar may leave fewer.
        kept = logits[tokens].astype(np.float64)
        if len(tokens) > 1 and steering.weight and _entropy(kept) >= steering.threshold:
            values = steering.weight * self._rewards(ids[self._start :], tokens.tolist())
            kept += values - values.max()  # A large reward would cost the logits their digits.
        logits.fill(-np.inf)
        logits[tokens] = kept.clip(min=np.finfo(logits.dtype).min)
        return logits

    def _is_reasoning(self, ids: Sequence[int]) -> bool:
        while self._reader is not None and self._start < len(ids):
            pieces = self._reader.add(ids[self._start])
            if any(isinstance(piece, str) and piece.strip() for piece in pieces):
                self._reader = None
            else:
                self._start += 1
        return self._reader is not None and self._reader.part == "reasoning"

    def _rewards(self, answer: Sequence[int], tokens: list[int]) -> np.ndarray:
        endings = ([] if token in self._stop_tokens else [token] for token in tokens)
        texts = [self._tokenizer.decode([*answer, *end], skip_special=True) for end in endings]
        found = self._steering.reward([self._question] * len(texts), texts)
        return one_each("reward", found, len(texts))


def _entropy(logits: np.ndarray) -> float:
    shifted = logits - logits.max()
    weights = np.exp(shifted)
    return float(np.log(weights.sum()) - weights @ shifted / weights.sum())
