"""Sparse junction steering, from "Inference-time Alignment via Sparse Junction Steering" (SIA).

A value model rescores the likeliest next tokens, but only where the language model is unsure. The
authors' code is at github.com/hurunyi/SIA. Unlike it, the scorer here reads text, so it need not
share the vocabulary, and a steered row keeps its total probability, so beams stay comparable.
"""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedModel, PreTrainedTokenizerBase

from foveal.decode.arrays import one_each
from foveal.decode.options import Scorer, check_gate
from foveal.errors import FovealError
from foveal.ops.checks import check_count


class JunctionSteering(LogitsProcessor):
    """A logits processor that steers `generate` with a value model, where the LM is unsure.

    It keeps the `top_k` logits. If their entropy reaches `threshold` nats, it adds to each logit
    `weight` times the value of the response that would end with that token.

    scorer: takes lists of prompts and of unfinished responses, and returns a value for each
    tokenizer: the language model's
    input_ids: [batch, tokens], as `generate` gets them. Each batch needs its own processor.
    prompts: what the scorer is told of each row's prompt; by default `input_ids` as text
    eos_token_id: tokens after which a row is left alone; by default the tokenizer's end and padding

    `generate` runs it after its penalties, and before temperature, top-k and top-p. It counts the
    `tokens` it saw, the `junctions` among them, the scorer's `calls` and the `candidates` scored.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        scorer: Scorer,
        tokenizer: PreTrainedTokenizerBase,
        input_ids: Tensor,
        *,
        threshold: float = 1.0,
        weight: float = 1.0,
        top_k: int = 10,
        prompts: Sequence[str] | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> None:
        if isinstance(scorer, PreTrainedModel) or not callable(scorer):
            raise FovealError(
                "scorer must be a function of prompts and responses; "
                "give a transformers model as RewardModel(model, its_tokenizer)"
            )
        if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or not len(input_ids):
            raise FovealError("input_ids must be the tensor [batch, tokens] that generate will get")
        check_gate(threshold, weight)
        check_count("top_k", top_k, 2)
        if prompts is None:
            prompts = tokenizer.batch_decode(input_ids, skip_special_tokens=True)
        if isinstance(prompts, str) or len(prompts) != len(input_ids):
            raise FovealError(f"prompts must be a list of {len(input_ids)} texts, one for each row")
        if eos_token_id is None:
            ends = (tokenizer.eos_token_id, tokenizer.pad_token_id)
            eos_token_id = [token for token in ends if token is not None]

        self.threshold, self.weight, self.top_k = threshold, weight, top_k
        self.junctions = self.calls = self.candidates = 0
        self._scorer, self._tokenizer = scorer, tokenizer
        self._prompt_ids, self._prompts = input_ids.clone(), list(prompts)
        self._ends = torch.as_tensor(eos_token_id, dtype=torch.long)
        self._longest = 0
        self._entropies: list[float] = []

    @property
    def tokens(self) -> int:
        return len(self._entropies)

    def is_junction(self, entropy: Tensor) -> Tensor:
        """Bool [rows], from the entropy of each unfinished row. Override it for another gate."""
        return entropy >= self.threshold

    def threshold_for(self, share: float) -> float:
        """The threshold that `share` of the tokens seen so far would have reached."""
        if not isinstance(share, (float, Real)) or not 0 <= share <= 1:
            raise FovealError(f"share must be from 0 to 1, not {share!r}")
        if not self._entropies:
            raise FovealError("no tokens were seen yet; first generate with threshold=math.inf")
        # Not the observed extremes, so that "none" and "all" also hold for new text.
        if share in (0, 1):
            return 0.0 if share else math.inf
        return float(np.quantile(self._entropies, 1 - share))

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        responses = self._responses(input_ids)
        logits, tokens = scores.topk(min(self.top_k, scores.shape[-1]))
        logits = logits.float()
        entropy = torch.special.entr(logits.softmax(-1)).sum(-1)
        ended = torch.isin(responses, self._ends.to(responses.device)).any(-1)
        # A constraint may have left a beam with no token at all.
        rows = (~ended & logits[:, 0].isfinite()).nonzero()[:, 0]
        self._entropies += entropy[rows].tolist()
        rows = rows[self.is_junction(entropy[rows])]
        self.junctions += len(rows)
        if len(rows) and self.weight:
            plain = logits[rows]
            owners = rows // (len(input_ids) // len(self._prompts))
            values = self._values(owners, responses[rows], tokens[rows], plain.isfinite())
            # Beam search sums scores, so an offset in the values would favour beams with junctions.
            steered = (plain.cpu() + self.weight * values).log_softmax(-1).to(plain)
            logits[rows] = steered + plain.logsumexp(-1, keepdim=True)
        return torch.full_like(scores, -math.inf).scatter(-1, tokens, logits.to(scores.dtype))

    def _responses(self, input_ids: Tensor) -> Tensor:
        """The generated tokens of each row. Raises if the rows do not start with the prompts."""
        batch, length = self._prompt_ids.shape
        expected = self._prompt_ids.repeat_interleave(len(input_ids) // batch, 0)
        # As when a later turn reuses this processor.
        jumped = input_ids.shape[1] > max(self._longest, length) + 1
        if jumped or not torch.equal(input_ids[:, :length], expected.to(input_ids)):
            raise FovealError(
                "generate got other input_ids than this JunctionSteering; make one for each batch"
            )
        self._longest = max(self._longest, input_ids.shape[1])
        return input_ids[:, length:]

    def _values(self, owners: Tensor, responses: Tensor, tokens: Tensor, allowed: Tensor) -> Tensor:
        """float64 [rows, top_k], on the CPU. Tokens that are already ruled out are not scored."""
        row, rank = allowed.nonzero().T
        extended = torch.cat([responses[row], tokens[row, rank, None]], 1)
        texts = self._tokenizer.batch_decode(extended, skip_special_tokens=True)
        prompts = [self._prompts[owner] for owner in owners[row].tolist()]
        found = one_each("scorer", self._scorer(prompts, texts), len(texts))
        self.calls += 1
        self.candidates += len(texts)
        values = torch.zeros(allowed.shape, dtype=torch.float64)
        return values.masked_scatter(allowed.cpu(), torch.from_numpy(found))
