"""Speculative decoding with the arguments of transformers' `generate`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, StopStringCriteria

from foveal.engine.draft_cost import DraftCost, usual_share
from foveal.engine.drafts import Proposer, Speculation
from foveal.engine.lookup import Lookup
from foveal.errors import FovealError
from foveal.hf.caching.rewind import is_croppable, truncate
from foveal.hf.hooks.layer_inputs import with_layer_inputs
from foveal.hf.hooks.positions import longest_input
from foveal.hf.hooks.slots import slots_of
from foveal.hf.state import decoder_of
from foveal.models.base import Floats

if TYPE_CHECKING:
    from foveal.decode.eagle.drafter import Drafter


_GPU_DRAFT_COST = 0.05  # A drafted token's share of a step's time there, by a guess.


def _proposer_for(
    draft: "Drafter | Literal['lookup']", model: PreTrainedModel, prompt: Sequence[int]
) -> Proposer:
    if draft == "lookup":
        return Lookup(prompt)
    from foveal.decode.eagle.drafter import Drafter, EagleProposer, Sizes  # Slow to import.

    if not isinstance(draft, Drafter):
        raise FovealError(f"draft must be 'lookup' or a Drafter, not {draft!r}")
    draft.check_target(Sizes.of(model.config))
    return EagleProposer(draft.to(model.device), model.get_input_embeddings())


class _Target:
    """The model that verifies drafts, and its cache. Raises if either cannot take drafts."""

    def __init__(self, model: PreTrainedModel, cache: Any) -> None:
        decoder = decoder_of(model)
        self.model, self._context_length = model, longest_input(decoder)
        self.cache = DynamicCache(config=model.config) if cache is None else cache
        rope = getattr(decoder.config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):
            raise FovealError(f"drafts would change the frequencies of {rope['rope_type']} RoPE")
        for slot in slots_of(decoder):
            slot.prepare(self.cache)
        if not isinstance(self.cache, DynamicCache) or not is_croppable(self.cache):
            raise FovealError("this model's cache cannot take drafted tokens back; use generate")

    def truncate(self, length: int) -> None:
        if length < self.cache.get_seq_length():
            truncate(self.cache, length)

    def prefill(self, prompt: Sequence[int]) -> None:
        self.truncate(len(prompt))
        if unread := prompt[self.cache.get_seq_length() :]:
            self._call(unread, logits_to_keep=1)

    def run_pass(self, speculation: Speculation, ids: Sequence[int], max_length: int) -> Floats:
        """Returns the logits that verify a new draft after the text `ids`."""
        room = min(max_length - 1, self._context_length) - len(ids)
        start, tokens = speculation.propose(ids, max(room, 0))
        self.truncate(start)
        if speculation.layers:
            output, states = with_layer_inputs(
                self.model, speculation.layers, partial(self._call, tokens)
            )
            for layer, hidden in zip(speculation.layers, states[0].unbind(1), strict=True):
                speculation.on_layer_input(layer, hidden.float().cpu().numpy())
        else:
            output = self._call(tokens)
        logits: Floats = output.logits[0, -1 - len(speculation.draft) :].float().cpu().numpy()
        return logits

    def _call(self, ids: Sequence[int], **options: Any) -> Any:
        tokens = torch.tensor([ids], device=self.model.device)
        return self.model(tokens, cache=self.cache, use_cache=True, **options)


def _draft_cost(model: PreTrainedModel) -> float:
    """Fixed, and not measured: here a pass's shape can move the logits, and runs should repeat."""
    if model.device.type != "cpu":
        return _GPU_DRAFT_COST
    return usual_share(bool(getattr(decoder_of(model).config, "num_experts_per_tok", None)))


def speculate(
    model: Any,
    input_ids: Tensor,
    *,
    draft: "Drafter | Literal['lookup']" = "lookup",
    streamer: Any = None,
    tokenizer: Any = None,
    **options: Any,
) -> Tensor:
    """What `model.generate(input_ids, **options)` gives, in fewer passes. For one unpadded text."""
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor, not {type(input_ids).__name__}")
    if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
        raise FovealError(f"input_ids must be [1, tokens], not {list(input_ids.shape)}")
    given = {name for name, value in options.items() if isinstance(value, Tensor)}
    if others := sorted(
        name for name in given - {"attention_mask"} if not name.endswith("_token_id")
    ):
        raise FovealError(f"drafts take no model input but input_ids, so not {others[0]}")
    if "attention_mask" in given and options["attention_mask"].shape != input_ids.shape:
        raise FovealError("drafts need the whole text as input_ids, also what the cache holds")
    config = options.get("generation_config") or model.generation_config
    # `generate` gives a custom loop neither its streamer nor its tokenizer.
    if strings := options.get("stop_strings", config.stop_strings):
        if tokenizer is None:
            raise FovealError("stop_strings need tokenizer=")
        criteria = options.get("stopping_criteria") or ()
        options["stopping_criteria"] = [*criteria, StopStringCriteria(tokenizer, strings)]
    proposer = _proposer_for(draft, model, input_ids[0].tolist())

    def loop(
        _: Any,
        ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Tensor:
        if len(ids) > 1 or generation_config.return_dict_in_generate:
            raise FovealError("drafts give one sequence, as a tensor: no beams, and no dictionary")
        mask = inputs.get("attention_mask")  # `generate` may have inferred it from a pad token.
        if mask is not None and not mask.all():
            raise FovealError("drafts need a text without padding")
        target = _Target(model, inputs.get("cache"))
        text, speculation = ids[0].tolist(), Speculation(proposer, DraftCost(_draft_cost(model)))
        target.prefill(text[:-1])
        if streamer is not None:
            streamer.put(ids.cpu())

        def choose(logits: Floats) -> int:
            """As `generate` does, so that a seed gives its text."""
            scores = logits_processor(ids, torch.from_numpy(logits)[None].to(ids.device))
            if generation_config.do_sample:
                return int(scores.softmax(-1).multinomial(1))
            return int(scores.cpu().numpy().argmax())  # Many times faster than PyTorch's.

        is_done = len(text) >= generation_config.max_length
        try:
            while not is_done:
                logits = target.run_pass(speculation, text, generation_config.max_length)
                for token in speculation.verify(logits, choose):
                    text.append(token)
                    ids = torch.cat([ids, ids.new_tensor([[token]])], dim=1)
                    if streamer is not None:
                        streamer.put(ids[:, -1].cpu())
                    if is_done := bool(stopping_criteria(ids, None).all()):
                        break
        finally:
            target.truncate(len(text) - 1)
        if streamer is not None:
            streamer.end()
        return ids

    output: Tensor = model.generate(
        input_ids, custom_generate=loop, **options | {"stop_strings": None}
    )
    return output
