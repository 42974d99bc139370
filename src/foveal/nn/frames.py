"""ARL², "Attend Locally, Remember Linearly", for streams of frames (github.com/lky-ang/ARL2)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

from foveal.errors import FovealError
from foveal.nn.causal import State, check_state, check_tokens
from foveal.nn.delta import DeltaGates, gated_delta_rule
from foveal.nn.heads import Heads
from foveal.nn.precision import unit, wide_type


class FrameAttention(nn.Module):
    """Softmax within a frame, in both directions, and a gated read of earlier frames' state.

    A denoiser calls `read` at every step, and `commit` once on the clean frame. Calling the layer
    does both for many frames, as training needs. Several video frames may count as one frame here.

    Masks are bool, with x's shape less the last axis, and False at padding, which may lie anywhere,
    takes no position and gives zeros. RoPE counts tokens, where the paper's is three-dimensional.
    """

    def __init__(self, heads: Heads) -> None:
        super().__init__()
        self.heads = heads
        eye = torch.eye(heads.head_dim)
        self.q_map = nn.Parameter(eye.repeat(heads.num_heads, 1, 1))
        self.k_map = nn.Parameter(eye.repeat(heads.num_kv_heads, 1, 1))
        self.v_map = nn.Parameter(eye.repeat(heads.num_kv_heads, 1, 1))
        self.gates = DeltaGates(heads.dim, torch.logspace(-3, -1, heads.num_kv_heads))
        self.share = nn.Linear(heads.dim, heads.num_heads)

    def read(self, x: Tensor, state: State | None = None, *, mask: Tensor | None = None) -> Tensor:
        """The output for one frame [batch, tokens, dim], which is not remembered."""
        check_tokens(x, mask)
        state = self._checked(state, x)
        x, real, positions = _frames(x[:, None], mask, state)
        return self._read(x, real, positions, state.tensors["memory"][:, None])[:, 0]

    def commit(self, x: Tensor, state: State | None = None, *, mask: Tensor | None = None) -> State:
        """The state after one frame [batch, tokens, dim]."""
        check_tokens(x, mask)
        state = self._checked(state, x)
        return self._write(*_frames(x[:, None], mask, state), state)[1]

    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        *,
        clean: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """For each frame of x [batch, frames, tokens, dim]: reads it, then commits `clean`'s.

        `clean` has x's shape, and defaults to x.
        """
        clean = x if clean is None else clean
        if x.ndim != 4 or 0 in x.shape or clean.shape != x.shape:
            raise FovealError(
                "x and clean must be the same [batch, frames, tokens, dim] and not empty, "
                f"not {list(x.shape)} and {list(clean.shape)}"
            )
        if mask is not None and (mask.dtype != torch.bool or mask.shape != x.shape[:3]):
            raise FovealError(
                f"mask must be bool {list(x.shape[:3])}, not {mask.dtype} {list(mask.shape)}"
            )
        state = self._checked(state, x)
        before, after = self._write(*_frames(clean, mask, state), state)
        return self._read(*_frames(x, mask, state), torch.stack(before, dim=1)), after

    def _checked(self, state: State | None, x: Tensor) -> State:
        if state is None:
            dtype = wide_type(x)
            memory = x.new_zeros(len(x), *self.k_map.shape, dtype=dtype)
            return State((0,) * len(x), {"memory": memory})
        check_state(state, x)
        state.check_names({"memory"})
        return state

    def _feature(self, x: Tensor, mapping: Tensor, positions: Tensor) -> Tensor:
        return unit(self.heads.rotate(x @ mapping, positions))

    def _read(self, x: Tensor, real: Tensor, positions: Tensor, memories: Tensor) -> Tensor:
        """`memories` is [batch, frames, KV heads, head_dim, head_dim]."""
        heads, shape = self.heads, x.shape
        x, real, positions, memories = (t.flatten(0, 1) for t in (x, real, positions, memories))
        q = heads.queries(x)
        turned = heads.rotate(q, positions), heads.rotate(heads.keys(x), positions)
        # A frame of padding alone attends to itself, to stay finite.
        seen = (real | ~real.any(1, keepdim=True))[:, None, None]
        local = sdpa(*turned, heads.values(x), seen, scale=heads.scale, enable_gqa=True)
        grouped = self._feature(q, self.q_map, positions).reshape(
            *memories.shape[:2], -1, q.shape[3]
        )
        recalled = (grouped.to(memories.dtype) @ memories).view(q.shape).to(local.dtype)
        share = self.share(x).mT[..., None].sigmoid() * heads.head_dim**-0.5
        return heads.merge(local + share * recalled).masked_fill(~real[..., None], 0).view(shape)

    def _write(
        self, x: Tensor, real: Tensor, positions: Tensor, state: State
    ) -> tuple[list[Tensor], State]:
        """The memory before each frame, and the state after the last."""
        heads, size = self.heads, x.shape[2]
        x, real, positions = (t.flatten(1, 2) for t in (x, real, positions))
        k, v = self._feature(heads.keys(x), self.k_map, positions), heads.values(x) @ self.v_map
        log_decay, beta = (self.gates(x) * real[:, None, :, None]).unbind(-1)
        memories = [state.tensors["memory"]]
        frames = (t.split(size, dim=2) for t in (k, v, log_decay, 2 * beta))
        for key, value, decay, strength in zip(*frames, strict=True):
            # The keys stand in for queries, whose output nothing reads.
            memories.append(gated_delta_rule(key, key, value, decay, strength, memories[-1])[1])
        seen = tuple(a + b for a, b in zip(state.seen, real.sum(1).tolist(), strict=True))
        return memories[:-1], State(seen, {"memory": memories[-1]})


def _frames(x: Tensor, mask: Tensor | None, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """x with zeros at padding, and its mask and positions [batch, frames, tokens]."""
    real = x.new_ones(x.shape[:3], dtype=torch.bool) if mask is None else mask.view(x.shape[:3])
    starts = torch.tensor(state.seen, device=x.device)[:, None]
    positions = (starts + real.flatten(1).cumsum(1) - 1).view(real.shape)
    return x.masked_fill(~real[..., None], 0), real, positions
