"""The way back from `mixers.install`, for layers that come to the model's own attention."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from foveal.hf.mixers import blocks_of, heads_of, twin, unsupported
from foveal.hf.state import decoder_of
from foveal.nn.attention import Attention
from foveal.nn.heads import Heads


def stock_copy(model: PreTrainedModel, heads: Sequence[Heads]) -> PreTrainedModel:
    """A copy of a converted model with its family's own attention, made of these modules."""
    stock = copy.deepcopy(model)
    vars(stock).pop("_is_stateful", None)
    decoder_of(stock).set_attn_implementation("sdpa" if stock._supports_sdpa else "eager")
    with torch.device("meta"):
        blanks = blocks_of(type(stock)(stock.config))
    for block, blank, parts in zip(blocks_of(stock), blanks, heads, strict=True):
        for name in dict(blank.self_attn.named_children()):
            setattr(blank.self_attn, name, getattr(parts, name))
        block.self_attn = blank.self_attn.train(block.training)
    return stock


@torch.no_grad()
def check_plain_attention(model: PreTrainedModel) -> None:
    """Refuses a family that does more than `Attention`, such as capping scores or skipping RoPE.

    Nothing in the modules shows that, so each layer is tried on random tokens.
    """
    model = twin(model).eval()
    decoder: Any = decoder_of(model)
    decoder.set_attn_implementation("eager")  # SDPA ignores a cap.
    generator = torch.Generator().manual_seed(0)
    for block, heads in zip(blocks_of(model), heads_of(model), strict=True):
        x = torch.randn(4, 16, heads.dim, generator=generator).to(next(heads.parameters()))
        x *= 2 / heads.k_proj(x).std()  # New weights give even attention, which hides everything.
        rope = decoder.rotary_emb(x, torch.arange(16, device=x.device)[None])
        # With no mask, only the last token's attention is causal.
        theirs = block.self_attn(x, position_embeddings=rope, attention_mask=None)[0][:, -1]
        try:
            error = (Attention(heads)(x)[0][:, -1] - theirs).norm()
        except RuntimeError as cause:
            raise unsupported(model, "its query and key norms are not Qwen3's") from cause
        if error > max(1e-4, 8 * torch.finfo(x.dtype).eps) * theirs.norm():
            raise unsupported(model, "its attention is not plain softmax with Llama's RoPE")
