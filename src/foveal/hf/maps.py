"""Shows each attention call of a transformers model to a function, which may change its map."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from foveal.errors import FovealError
from foveal.hf import mixers, patches

NAME = "foveal_maps"  # In transformers' attention and mask registries.
_REPLACED = (mixers.NAME, patches.NAME)
VISITOR_KEY = "foveal_visitor"  # Models hand their keywords down to each attention call.


@dataclass(frozen=True)
class Map:
    """One layer's attention map as its factors, so that keeping it takes linear memory."""

    query: Tensor  # [batch, heads, queries, head_dim]
    key: Tensor  # [batch, KV heads, keys, head_dim]
    scale: float
    visible: Tensor | None  # Bool, broadcastable to `shape`.

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:3], self.key.shape[2])

    def logits(self) -> Tensor:
        """[batch, heads, queries, keys], without masks or position bias."""
        return self.query * self.scale @ _repeated(self.key, self.shape[1]).mT

    def to(self, like: Tensor) -> "Map":
        visible = None if self.visible is None else self.visible.to(like.device)
        return Map(self.query.to(like), self.key.to(like), self.scale, visible)


Visitor = Callable[[Map], Map]  # From a layer's own map to the one that it is to use.


def check_model(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    if model.config.is_encoder_decoder or getattr(model.config, "mask_ratio", None):
        raise FovealError(
            f"{type(model).__name__} chooses its own decoder inputs or patches, so two models' "
            f"maps may not match: call map_loss on their logits instead"
        )
    if model.config._attn_implementation in _REPLACED:
        raise FovealError("this model has MiTA or converted layers, and so no softmax map to show")
    if not model._can_set_attn_implementation():
        raise FovealError(
            f"{type(model).__name__} does not use transformers' attention registry: "
            f"call map_loss on its logits instead"
        )


def run(model: nn.Module, visitor: Visitor, /, *args: Any, **inputs: Any) -> Any:
    """Calls the model with `visitor` in each attention layer, and leaves it as it was."""
    if model.training and getattr(model, "is_activation_checkpointing", False):
        raise FovealError(
            "the backward pass would recompute attention without the teacher: "
            "call student.activation_checkpointing_disable()"
        )
    with _implementation(model):
        return model(*args, **inputs, **{VISITOR_KEY: visitor})


@contextmanager
def _implementation(model: Any) -> Iterator[None]:
    before = _implementations(model.config)
    model.set_attn_implementation(NAME)
    try:
        yield
    finally:
        model.set_attn_implementation(before)


def _implementations(config: Any) -> dict[str, Any]:
    parts = {name: getattr(config, name) for name in config.sub_configs}
    nested = {name: _implementations(part) for name, part in parts.items() if part is not None}
    return {"": config._attn_implementation, **nested}


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head_dim] and returns [batch, tokens, heads, head_dim]."""
    if VISITOR_KEY not in kwargs:
        raise FovealError(
            f"{type(module).__name__} is not given the model's keywords, so its map is out of "
            f"reach: call map_loss on its logits instead"
        )
    if kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None:
        raise FovealError(
            f"{type(module).__name__} caps its logits or has learned sinks, so its map is not a "
            f"softmax of queries and keys: call map_loss on its logits instead"
        )
    bias, visible = attention_mask, None  # BEiT's position bias comes added to the mask.
    if bias is not None and bias.dtype == torch.bool:
        bias, visible = None, bias
    elif bias is not None:
        visible = bias > torch.finfo(bias.dtype).min / 2
    if (position_bias := kwargs.get("position_bias")) is not None:
        bias = position_bias if bias is None else bias + position_bias
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    used = kwargs[VISITOR_KEY](Map(query, key, scale, visible))
    bias = None if bias is None else bias.to(query.dtype)
    if used.visible is not None:
        bias = query.new_zeros(()) if bias is None else bias
        bias = torch.where(used.visible, bias, torch.finfo(query.dtype).min)
    key, value = (_repeated(x, query.shape[1]) for x in (used.key, value))
    out = sdpa(used.query, key, value, bias, kwargs.get("dropout", 0.0), scale=used.scale)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, eager_mask)  # Additive, and explicit even if only causal.
