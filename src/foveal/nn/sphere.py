"""SpRePE: positions on a sphere as reflections of queries and keys.

After "Spherical Reflection Position Embedding" and https://github.com/jiqingsong/SpRePE.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.functional import scaled_dot_product_attention as sdpa

from foveal.errors import FovealError
from foveal.nn.causal import check_tokens
from foveal.nn.heads import Heads
from foveal.nn.precision import wide_type
from foveal.ops.checks import check_count


def sphere_points(latitude: Tensor | float, longitude: Tensor | float) -> Tensor:
    """Unit vectors [..., 3] from angles in degrees, which broadcast. z points north."""
    latitude, longitude = torch.as_tensor(latitude), torch.as_tensor(longitude)
    if (latitude.abs() > 90.001).any():  # Radians, converted, can overshoot.
        raise FovealError("latitude must be from -90 to 90 degrees; is it longitude or colatitude?")
    up, east = torch.broadcast_tensors(latitude.deg2rad(), longitude.deg2rad())
    return torch.stack([up.cos() * east.cos(), up.cos() * east.sin(), up.sin()], dim=-1)


class SphereEmbedding(nn.Module):
    """Reflects each triple of channels in the plane that swaps its token's point with an anchor.

    Between a query at p and a key at r, the two reflections make a rotation that carries r to p.
    `anchors` [num_heads, 3, head_dim // 3] are random, frozen and part of the state dict. With
    grouped queries, `num_heads` counts the KV heads.

    Unlike in the authors' code, points come with each call, triple i is channel i of each third of
    a head, and up to two last channels pass unchanged, so any `head_dim` from 3 works.
    """

    anchors: Tensor

    def __init__(self, num_heads: int, head_dim: int) -> None:
        super().__init__()
        check_count("num_heads", num_heads, 1)
        check_count("head_dim", head_dim, 3)
        self.num_heads, self.head_dim = num_heads, head_dim
        self.register_buffer("anchors", normalize(torch.randn(num_heads, 3, head_dim // 3), dim=1))

    def forward(self, x: Tensor, points: Tensor) -> Tensor:
        """Embeds queries or keys [batch, heads, tokens, head_dim], after any norm.

        `points` is [tokens, 3] for a fixed grid or [batch, tokens, 3]. Only directions count.
        """
        self._check(x, points)
        # Near an anchor, the difference would lose all its digits in half precision.
        dtype = wide_type(x)
        points = normalize(points.to(x.device, dtype), dim=-1)
        anchors = normalize(self.anchors.to(dtype), dim=1)
        gaps = points[..., None, None, :, :, None] - anchors[:, None, None]
        # [batch?, heads, 1, tokens, 3, triples], of length √2; zero for a point on its anchor.
        normals = (gaps * (gaps.square().sum(-2, keepdim=True) / 2 + 1e-20).rsqrt()).to(x.dtype)
        used = self.head_dim // 3 * 3
        triples = x[..., :used].unflatten(-1, (3, -1)).unflatten(1, (self.num_heads, -1))
        y = triples - normals * (normals * triples).sum(-2, keepdim=True)
        y = y.flatten(-2).flatten(1, 2)
        return y if used == self.head_dim else torch.cat([y, x[..., used:]], dim=-1)

    def _check(self, x: Tensor, points: Tensor) -> None:
        if x.ndim != 4 or x.shape[1] % self.num_heads or x.shape[3] != self.head_dim:
            raise FovealError(
                f"x must be [batch, a multiple of {self.num_heads} heads, tokens, "
                f"{self.head_dim}], not {list(x.shape)}"
            )
        batch, _, tokens, _ = x.shape
        if points.shape not in ((tokens, 3), (1, tokens, 3), (batch, tokens, 3)):
            raise FovealError(
                f"points must be [{tokens}, 3] or [{batch}, {tokens}, 3], not "
                f"{list(points.shape)}; sphere_points makes them from latitude and longitude"
            )


class SphereAttention(nn.Module):
    """Bidirectional softmax attention with a `SphereEmbedding` in place of RoPE."""

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        if heads.rotary is not None:
            raise FovealError("SpRePE takes the place of RoPE; give Heads(..., rope=None)")
        self.heads = heads
        self.embedding = SphereEmbedding(heads.num_kv_heads, heads.head_dim)

    def forward(self, x: Tensor, points: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Mixes x [batch, tokens, dim] at `points` [tokens, 3] or [batch, tokens, 3].

        `mask` is bool [batch, tokens], False at padding, which is unseen and gives zeros.
        """
        check_tokens(x, mask)
        heads, visible = self.heads, None
        if mask is not None:
            x, visible = x.masked_fill(~mask[..., None], 0), mask[:, None, None]
            if points.shape == (*mask.shape, 3):  # Padding may have NaN for its place too.
                points = points.to(x.device).masked_fill(~mask[..., None], 0)
        q, k = self.embedding(heads.queries(x), points), self.embedding(heads.keys(x), points)
        y = heads.merge(sdpa(q, k, heads.values(x), visible, scale=heads.scale, enable_gqa=True))
        return y if mask is None else y.masked_fill(~mask[..., None], 0)
