"""transformers models as scorers of one response, and as judges of two.

Prompts and responses stay text: whatever spells a control token is tokenised in pieces.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foveal.decode.verdicts import comparison, spellings, warn_if_evasive
from foveal.errors import FovealError
from foveal.hf.hooks.positions import longest_input
from foveal.hf.tokenizer import TransformersTokenizer
from foveal.ops.checks import check_count
from foveal.text.chat import encode_chat
from foveal.text.pieces import control_pattern


class RewardModel:
    """A sequence classifier as a scorer: lists of prompts and responses give float32 [count].

    The value is the model's single output, or else the log-probability of `label`.

    reads: "chat" for its chat template, "pair" for prompt and response as two segments, or
        "response" alone. The default is "chat" with a template, or else "pair" for a single output.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        label: str | int | None = None,
        reads: Literal["chat", "pair", "response"] | None = None,
        batch_size: int = 64,
    ) -> None:
        check_count("batch_size", batch_size, 1)
        if (
            not isinstance(model, PreTrainedModel)
            or model.can_generate()
            or model.base_model is model
        ):
            raise FovealError("load a reward model with AutoModelForSequenceClassification")
        names: Any = model.config.id2label
        indices = {name: i for i, name in names.items()} | {i: i for i in names}
        if label not in indices and (label is not None or len(names) > 1):
            raise FovealError(f"label must be one of {list(names.values())}, not {label!r}")
        if reads is None:
            reads = "chat" if tokenizer.chat_template else "pair" if len(names) == 1 else "response"
        if reads not in ("chat", "pair", "response"):
            raise FovealError(f"reads must be 'chat', 'pair' or 'response', not {reads!r}")
        self._model, self._reads = model, reads
        self._label = indices[label] if len(names) > 1 else None
        self._limit = min(tokenizer.model_max_length, longest_input(model))
        # Without a padding token, decoders refuse any batch.
        padless = model.config.get_text_config().pad_token_id is None
        self._batch_size = 1 if padless else batch_size
        # Candidates differ in their last token, so a long text must lose its start.
        self._tokenizer = copy.deepcopy(tokenizer)
        self._tokenizer.truncation_side = "left"
        self._chat_tokenizer = TransformersTokenizer(self._tokenizer)
        self._controls = control_pattern(self._chat_tokenizer, markup=False)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], responses: Sequence[str]) -> Tensor:
        _check_lists("prompts and responses", prompts, responses)
        inputs = [self._encode(*texts) for texts in zip(prompts, responses, strict=True)]
        values, device = torch.zeros(len(inputs)), self._model.device
        for rows in self._batches([len(one["input_ids"]) for one in inputs]):
            batch = {
                name: torch.tensor([inputs[row][name] for row in rows], device=device)
                for name in inputs[0]
            }
            logits = self._model(**batch).logits.float().cpu()
            values[rows] = self._values(logits)
        return values

    def _values(self, logits: Tensor) -> Tensor:
        if logits.ndim != 2:
            raise FovealError("load a reward model with AutoModelForSequenceClassification")
        kind = getattr(self._model.config, "problem_type", None)
        if self._label is not None and kind != "regression":
            independent = kind == "multi_label_classification"
            logits = logsigmoid(logits) if independent else logits.log_softmax(-1)
        return logits[:, self._label or 0]

    def _encode(self, prompt: str, response: str) -> dict[str, list[int]]:
        if self._reads == "chat":
            turns = [("user", prompt), ("assistant", response)]
            ids = encode_chat(self._chat_tokenizer, turns, closed=True)[-self._limit :]
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}
        # A Unigram vocabulary has its control tokens as pieces, so their spellings are broken up.
        prompt, response = (self._controls.sub(r"\g<0> ", text) for text in (prompt, response))
        # In a list, since an empty response would otherwise count as no second segment.
        texts = ([prompt], [response]) if self._reads == "pair" else ([response], None)
        options: Any = {"truncation": True, "max_length": self._limit, "split_special_tokens": True}
        encoded = self._tokenizer(*texts, **options)
        if not encoded["input_ids"][0]:  # No text, and a tokenizer that adds nothing to it.
            encoded = self._tokenizer(["\n"])
        return {name: rows[0] for name, rows in encoded.items()}

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Rows of one length, since models disagree on how to pad and candidates hardly need it."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for _, group in groupby(order, key=lengths.__getitem__):
            rows, size = list(group), self._batch_size
            yield from (rows[start : start + size] for start in range(0, len(rows), size))


class ChatJudge:
    """A chat model as a pairwise judge: a prompt and two lists of responses give float32 [count].

    Each is the probability that the first response wins: that the model's answer to `question`
    begins with A, given that it begins with A or B. A pair takes one forward pass.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        question: str = "Which response is better?",
        batch_size: int = 8,
    ) -> None:
        check_count("batch_size", batch_size, 1)
        check_causal(model)
        self._model, self._tokenizer = model, TransformersTokenizer(tokenizer)
        self._question, self._batch_size = question, batch_size
        self._letters = [spellings(self._tokenizer, letter) for letter in "AB"]

    @torch.no_grad()
    def __call__(self, prompt: str, firsts: Sequence[str], seconds: Sequence[str]) -> Tensor:
        _check_lists("firsts and seconds", firsts, seconds)
        rows = [self._encode(prompt, *pair) for pair in zip(firsts, seconds, strict=True)]
        verdicts = torch.zeros(len(rows), 2)
        for start in range(0, len(rows), self._batch_size):
            part = slice(start, start + self._batch_size)
            verdicts[part] = self._verdicts(rows[part])
        warn_if_evasive(float(verdicts.exp().sum(-1).mean()))
        return verdicts.softmax(-1)[:, 0]

    def _encode(self, prompt: str, first: str, second: str) -> Tensor:
        parts = {"Request": prompt, "Response A": first, "Response B": second}
        ids = encode_chat(self._tokenizer, [("user", comparison(parts, self._question))])
        if len(ids) > longest_input(self._model):
            raise FovealError(
                f"a prompt and two responses take {len(ids)} tokens, but the judge reads "
                f"{longest_input(self._model)}; shorten them or use another judge"
            )
        return torch.tensor(ids, device=self._model.device)

    def _verdicts(self, rows: list[Tensor]) -> Tensor:
        """[rows, 2]: the log-probabilities of the two letters."""
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        mask = (ids >= 0).long()
        output = self._model(
            ids.clamp(min=0),
            attention_mask=mask,
            position_ids=(mask.cumsum(-1) - 1).clamp(min=0),
            logits_to_keep=1,
        )
        scores = output.logits[:, -1].float().log_softmax(-1)
        return torch.stack([scores[:, tokens].logsumexp(-1) for tokens in self._letters], 1).cpu()


def check_causal(model: object) -> None:
    causal = isinstance(model, PreTrainedModel) and model.can_generate()
    if not causal or model.config.is_encoder_decoder:  # type: ignore[attr-defined]
        raise FovealError(f"a causal language model is needed, not {type(model).__name__}")


def _check_lists(names: str, left: Sequence[str], right: Sequence[str]) -> None:
    texts = all(isinstance(text, str) for text in (*left, *right))
    if isinstance(left, str) or isinstance(right, str) or len(left) != len(right) or not texts:
        raise FovealError(f"{names} must be two lists of texts, of one length")
