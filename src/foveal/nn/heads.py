"""The projections into heads and back, which a layer owns or takes over from a pretrained model."""

import torch
from torch import Tensor, nn

from foveal.errors import FovealError
from foveal.ops.checks import check_count


class Rotary(nn.Module):
    """RoPE (Su et al., 2021) as Llama lays it out: channel i turns with channel i + width / 2."""

    def __init__(self, frequencies: Tensor, gain: float = 1.0) -> None:
        super().__init__()
        # Not a buffer: `half()` would round it, which ruins far positions, and `to_empty` lose it.
        self._frequencies, self.gain = frequencies.detach().float().clone(), gain

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Turns x [batch, heads, tokens, head_dim] to `positions` [batch, tokens]."""
        if self._frequencies.device != x.device and not x.is_meta:
            self._frequencies = self._frequencies.to(x.device)
        angles = positions[:, None, :, None] * self._frequencies.to(x.device)
        cos, sin = (angles.cos() * self.gain).to(x.dtype), (angles.sin() * self.gain).to(x.dtype)
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class Heads(nn.Module):
    """Query, key, value and output projections, named as in Llama, with RoPE unless `rope` is None.

    Every layer is built around one. Query head h reads KV head h // (num_heads / num_kv_heads).
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        rope: float | None = 10_000.0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        check_count("dim", dim, 1)
        check_count("num_heads", num_heads, 1)
        if head_dim is None and dim % num_heads:
            raise FovealError(f"{num_heads} heads do not divide dim {dim}; give head_dim")
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        head_dim = dim // num_heads if head_dim is None else head_dim
        check_count("num_kv_heads", num_kv_heads, 1)
        check_count("head_dim", head_dim, 1)
        if num_heads % num_kv_heads:
            raise FovealError(f"num_kv_heads must divide {num_heads} heads, not be {num_kv_heads}")
        if rope is not None and (head_dim % 2 or not rope > 0):
            raise FovealError(
                f"RoPE needs an even head_dim and a positive base, not {head_dim} and {rope}"
            )
        self.dim, self.head_dim = dim, head_dim
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.scale: float = head_dim**-0.5
        self.q_proj: nn.Module = nn.Linear(dim, num_heads * head_dim, bias)
        self.k_proj: nn.Module = nn.Linear(dim, num_kv_heads * head_dim, bias)
        self.v_proj: nn.Module = nn.Linear(dim, num_kv_heads * head_dim, bias)
        self.o_proj: nn.Module = nn.Linear(num_heads * head_dim, dim, bias)
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        self.rotary = None
        if rope is not None:
            channels = torch.arange(0, head_dim, 2, device="cpu").float()
            self.rotary = Rotary(1 / rope ** (channels / head_dim))

    def queries(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] to [batch, heads, tokens, head_dim], before RoPE."""
        normed: Tensor = self.q_norm(self._project(self.q_proj, x))
        return normed

    def keys(self, x: Tensor) -> Tensor:
        normed: Tensor = self.k_norm(self._project(self.k_proj, x))
        return normed

    def values(self, x: Tensor) -> Tensor:
        return self._project(self.v_proj, x)

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        turned: Tensor = x if self.rotary is None else self.rotary(x, positions)
        return turned

    def split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_dim)).transpose(1, 2)

    def merge(self, y: Tensor) -> Tensor:
        """[batch, heads, tokens, head_dim] to [batch, tokens, dim]."""
        output: Tensor = self.o_proj(y.transpose(1, 2).flatten(2))
        return output

    def repeat(self, x: Tensor) -> Tensor:
        """A tensor [batch, KV heads, ...] with a copy for each query head."""
        return x.repeat_interleave(self.num_heads // self.num_kv_heads, dim=1)

    def causal_scores(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [batch, heads, tokens, tokens] from the start of a text, and the causal mask."""
        positions = torch.arange(q.shape[2], device=q.device)[None]
        q, k = self.rotate(q, positions), self.rotate(k, positions)
        return q * self.scale @ self.repeat(k).mT, positions <= positions.T

    def _project(self, projection: nn.Module, x: Tensor) -> Tensor:
        if x.shape[-1] != self.dim:
            raise FovealError(f"x is {x.shape[-1]} wide, but the layer's dim is {self.dim}")
        return self.split(projection(x))
