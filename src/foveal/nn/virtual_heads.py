"""Virtual Head Attention (arXiv 2610.17959): cheaper to train than the GQA that it folds into."""

import copy

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.nn.attention import Attention, attend
from foveal.nn.causal import CausalLayer, Span, Tensors
from foveal.nn.heads import Heads
from foveal.nn.precision import wide_type
from foveal.ops.checks import check_count


class VirtualHeadAttention(CausalLayer):
    """Grouped-query attention whose G groups share one group's query projection.

    Each group multiplies the shared queries by its own `premix` [G, head_dim, head_dim], before
    their norm and RoPE. The H heads' outputs are then mixed by I + U Vᵀ, where `postmix_u` and
    `postmix_v` are [H, rank], and `rank` is H / 4 by default. The paper has G = 2.

    The layer works on a copy of `heads` that keeps only the first group's queries. It is therefore
    a way to train, and does not preserve a pretrained layer. The authors' optional output gate is
    left out, since it would not fold.
    """

    def __init__(self, heads: Heads, *, rank: int | None = None) -> None:
        super().__init__()
        groups, width = heads.num_kv_heads, heads.head_dim
        rank = max(heads.num_heads // 4, 1) if rank is None else rank
        check_count("rank", rank, 1)
        if groups == heads.num_heads > 2:
            raise FovealError(
                f"with {groups} KV heads for {groups} heads, all would share one query; "
                "set num_kv_heads (num_key_value_heads in a model's config) to 2"
            )
        weight, bias = weights_of(heads.q_proj)
        self.heads = copy.deepcopy(heads)
        rows = len(weight) // groups
        self.heads.q_proj = linear(weight[:rows], None if bias is None else bias[:rows])
        noise = weight.new_empty(groups, width, width).normal_(std=0.1 / width**0.5)
        self.premix = nn.Parameter(torch.eye(width).to(noise) + noise)
        self.postmix_u = nn.Parameter(weight.new_empty(heads.num_heads, rank).normal_(std=0.01))
        self.postmix_v = nn.Parameter(weight.new_zeros(heads.num_heads, rank))

    def mix(self, x: Tensor, past: Tensors, span: Span) -> tuple[Tensor, Tensors]:
        heads, positions = self.heads, span.positions()
        shared = heads.split(heads.q_proj(x))
        q = heads.q_norm(torch.einsum("bitd,gde->bgite", shared, self.premix).flatten(1, 2))
        q, k = heads.rotate(q, positions), heads.rotate(heads.keys(x), positions)
        y, kept = attend(q, k, heads.values(x), past, span, heads.scale)
        y = y + torch.einsum("bhtd,hj->bjtd", y, self.postmix_u @ self.postmix_v.T)
        return heads.merge(y), kept

    @torch.no_grad()
    def fold(self) -> Attention:
        """A plain layer with the same outputs and states, and weights of its own."""
        heads = copy.deepcopy(self.heads)
        # Half-precision weights are rounded once, at the end.
        dtype = wide_type(self.premix)
        premix, u, v = (p.to(dtype) for p in (self.premix, self.postmix_u, self.postmix_v))

        def premixed(rows: Tensor) -> Tensor:
            shared = rows.to(dtype).unflatten(0, (-1, heads.head_dim))
            return torch.einsum("id...,gde->gie...", shared, premix).flatten(0, 2).to(rows.dtype)

        weight, bias = weights_of(heads.q_proj)
        heads.q_proj = linear(premixed(weight), None if bias is None else premixed(bias))
        weight, bias = weights_of(heads.o_proj)
        columns = weight.to(dtype).unflatten(1, (-1, heads.head_dim))
        heads.o_proj = linear((columns + u @ v.T @ columns).flatten(1).to(weight.dtype), bias)
        return Attention(heads).train(self.training)


def weights_of(projection: nn.Module) -> tuple[Tensor, Tensor | None]:
    # Quantised layers and adapters often subclass Linear, and `weight` is not all that they apply.
    if type(projection) is not nn.Linear:
        raise FovealError(
            f"virtual heads need plain nn.Linear projections, not {type(projection).__name__}; "
            "load the model unquantised, and merge any adapters"
        )
    return projection.weight, projection.bias


def linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A layer that holds copies of these tensors."""
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format))
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach().clone())
    return layer
