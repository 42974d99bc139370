"""The state that `enable` keeps on a model's decoder, and the keywords that carry it to layers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from foveal.errors import FovealError
from foveal.hf.rotary import Scaling
from foveal.host.budget import Budget
from foveal.host.stats import AttentionStats
from foveal.ops.decoder import Lookahead

NAME = "foveal"  # In transformers' attention and mask registries.

# Models pass their keywords down to each layer's cache update and attention call. The hook of
# `enable` adds the `EnabledState` under STATE_KEY, and a cache layer that has stored the call's
# tokens in an index adds itself under LAYER_KEY.
STATE_KEY = "foveal_state"
LAYER_KEY = "foveal_layer"
SHARED_KEY = "foveal_shared"  # A dict for one call: by layer, the indexes that later layers read.


@dataclass
class EnabledState:
    threshold: float
    cache_dtype: torch.dtype | None
    previous: str  # The attention implementation to restore, which also serves the exact path.
    reasons: list[str | None]  # For each layer, why the index cannot serve it, or None.
    scalings: list[Scaling]
    # By layer, the earlier one whose index it reads.
    sources: dict[int, int] = field(default_factory=dict)
    is_switched: bool = False  # Whether attention was switched, for the index or native blocks.
    hooks: list[RemovableHandle] = field(default_factory=list)
    stats: AttentionStats = field(default_factory=AttentionStats)
    in_chunks: bool | None = None  # The result of `continues_in_chunks`, once it is known.
    budget: Budget | None = None
    lookahead: Lookahead | None = None

    def serves(self, layer: int | None) -> bool:
        return layer is not None and layer < len(self.reasons) and self.reasons[layer] is None


def decoder_of(model: Any) -> PreTrainedModel:
    """The stack of text layers in a causal LM, a vision-language model or an adapter's wrapper."""
    if not isinstance(model, nn.Module) or not hasattr(model, "get_decoder"):
        raise TypeError(f"expected a transformers model, not {type(model).__name__}")
    wrapper: Any = model
    if wrapper.config.is_encoder_decoder:
        raise FovealError(
            f"Foveal serves causal language models; {type(model).__name__} is an encoder-decoder"
        )
    decoder = wrapper.get_decoder()
    found: PreTrainedModel = decoder if isinstance(decoder, PreTrainedModel) else wrapper.base_model
    return found


def state_of(decoder: nn.Module) -> EnabledState | None:
    """None if the model is not enabled."""
    return vars(decoder).get(STATE_KEY)


def enabled_state(decoder: nn.Module) -> EnabledState:
    state = state_of(decoder)
    if state is None:
        raise FovealError("this model is not enabled: call foveal.enable(model) first")
    return state
