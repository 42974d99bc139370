"""Speculative decoding with the arguments of transformers' `generate`."""

import sys
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel, StopStringCriteria

from foveal.decode.eagle import Drafter, Following
from foveal.decode.lookup import Lookup
from foveal.decode.speculative import Proposer, decode
from foveal.errors import FovealError
from foveal.hf.rewind import crop_to, is_croppable
from foveal.hf.state import decoder_of


def proposer_for(
    draft: Drafter | Literal["lookup"], model: PreTrainedModel, prompt: Sequence[int]
) -> Proposer:
    if isinstance(draft, Drafter):
        return Following(draft, model)
    if draft != "lookup":
        raise FovealError(f"draft must be 'lookup' or a Drafter, not {draft!r}")
    return Lookup(prompt)


class _Cached:
    draft_room = sys.maxsize

    def __init__(self, model: PreTrainedModel, cache: Any) -> None:
        self.model, self.cache = model, cache

    def extend(self, ids: Sequence[int], **options: Any) -> Any:
        tokens = torch.tensor([ids], device=self.model.device)
        output = self.model(tokens, cache=self.cache, use_cache=True, **options)
        rope = getattr(decoder_of(self.model).config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):
            raise FovealError(f"drafts would change the frequencies of {rope['rope_type']} RoPE")
        if not isinstance(self.cache, DynamicCache) or not is_croppable(self.cache):
            raise FovealError("this model's cache cannot take drafted tokens back; use generate")
        return output

    def take_back(self, count: int) -> None:
        if count:
            crop_to(self.cache, self.cache.get_seq_length() - count)


def speculate(
    model: Any,
    input_ids: Tensor,
    *,
    draft: Drafter | Literal["lookup"] = "lookup",
    streamer: Any = None,
    tokenizer: Any = None,
    **options: Any,
) -> Tensor:
    """What `model.generate(input_ids, **options)` gives, in fewer passes. For one unpadded text."""
    if input_ids.ndim != 2 or len(input_ids) != 1 or not input_ids.numel():
        raise FovealError(f"input_ids must be [1, tokens], not {list(input_ids.shape)}")
    if not options.setdefault("attention_mask", torch.ones_like(input_ids)).all():
        raise FovealError("drafts need a text without padding")
    config = options.get("generation_config") or model.generation_config
    # `generate` gives a custom loop neither its streamer nor its tokenizer.
    if strings := options.get("stop_strings", config.stop_strings):
        if tokenizer is None:
            raise FovealError("stop_strings need tokenizer=")
        criteria = options.get("stopping_criteria") or ()
        options["stopping_criteria"] = [*criteria, StopStringCriteria(tokenizer, strings)]
    proposer = proposer_for(draft, model, input_ids[0].tolist())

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
        cache = inputs.get("cache")
        target = _Cached(model, DynamicCache(config=model.config) if cache is None else cache)
        prompt, most = ids[0].tolist(), generation_config.max_length - ids.shape[1]
        target.take_back(max(target.cache.get_seq_length() - len(prompt) + 1, 0))
        if unread := prompt[target.cache.get_seq_length() : -1]:
            target.extend(unread, logits_to_keep=1)
        if streamer is not None:
            streamer.put(ids.cpu())
        sample = bool(generation_config.do_sample)
        for token in decode(target, prompt, most, logits_processor, sample, proposer):
            ids = torch.cat([ids, ids.new_tensor([[token]])], dim=1)
            if streamer is not None:
                streamer.put(ids[:, -1].cpu())
            if stopping_criteria(ids, None).all():
                break
        target.take_back(target.cache.get_seq_length() - ids.shape[1] + 1)
        if streamer is not None:
            streamer.end()
        return ids

    output: Tensor = model.generate(
        input_ids, custom_generate=loop, **options | {"stop_strings": None}
    )
    return output
