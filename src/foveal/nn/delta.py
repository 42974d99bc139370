"""The gated delta rule (Yang et al., 2024): a fixed-size memory that overwrites by key."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from foveal.errors import FovealError
from foveal.ops.checks import check_count


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    chunk_size: int = 32,
    erase: bool = True,
) -> tuple[Tensor, Tensor]:
    """Runs S ← a (I - β k kᵀ) S + β k vᵀ, and reads scale · Sᵀq after each token.

    q is [batch, heads, tokens, key_dim]. k (of unit length) and v are [batch, KV heads, tokens,
    key_dim or value_dim]; log a ≤ 0 and β are [batch, KV heads, tokens], and both 0 at padding.
    Returns the output in v's type, and S [batch, KV heads, key_dim, value_dim] in at least float32.

    `scale` defaults to 1 / √key_dim. A `chunk_size` of 1, or a single token, takes the recurrent
    form. `erase=False` drops the factor (I - β k kᵀ), which leaves gated accumulation.
    """
    _check(q, k, v, log_decay, beta, state)
    check_count("chunk_size", chunk_size, 1)
    batch, heads, length, width = k.shape
    given, dtype = v.dtype, torch.promote_types(v.dtype, torch.float32)
    if state is None:
        state = v.new_zeros(batch, heads, width, v.shape[3])
    # A KV head's queries become further rows of one product, so its state is not copied.
    q = q.unflatten(1, (heads, -1)).transpose(2, 3)
    q, k, v, log_decay, beta, state = (
        x.to(dtype).flatten(0, 1) for x in (q, k, v, log_decay, beta, state)
    )
    size = min(chunk_size, length)
    with torch.autocast(q.device.type, enabled=False):
        if size == 1:
            y, state = _recurrent(q, k, v, log_decay, beta, state, erase)
        else:
            y, state = _chunked(q, k, v, log_decay, beta, state, erase, size)
    y = y.transpose(1, 2) * (width**-0.5 if scale is None else scale)
    return y.reshape(batch, -1, length, y.shape[3]).to(given), state.unflatten(0, (batch, heads))


def _recurrent(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, erase: bool
) -> tuple[Tensor, Tensor]:
    outputs = []
    rows = q, k[:, :, None], v[:, :, None], _exp(log_decay)[..., None, None], beta[..., None, None]
    for query, key, value, decay, strength in zip(*(x.unbind(1) for x in rows), strict=True):
        state = state * decay
        news = torch.baddbmm(value, key, state, alpha=-1) if erase else value
        state = torch.addcmul(state, key.mT, strength * news)
        outputs.append(torch.bmm(query, state))
    return torch.stack(outputs, dim=1), state


def _chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor,
    erase: bool,
    size: int,
) -> tuple[Tensor, Tensor]:
    length = k.shape[1]
    q, k, v, log_decay, beta = (_chunks(x, size) for x in (q, k, v, log_decay, beta))
    total = log_decay.clamp(min=_floor(k.dtype)).cumsum(2)
    kept = _exp(total)[..., None]  # Of the incoming state, at each token.
    between = _exp(total[..., None] - total[..., None, :]).tril()
    if erase:
        # The decays factor out of the inverse. Inside the solve they would reach denormals.
        eye = torch.eye(size, dtype=k.dtype, device=k.device)
        system = (k @ k.mT) * beta[..., None]
        inverse = torch.linalg.solve_triangular(system, eye, upper=False, unitriangular=True)
        mixing = inverse * between * beta[..., None, :]
    else:
        mixing = torch.diag_embed(beta)
    scores = ((q.flatten(2, 3) @ k.mT).unflatten(2, (size, -1)) * between[..., None, :]).flatten(
        2, 3
    )
    rows = (
        (q * kept[..., None]).flatten(2, 3),
        k * kept,
        v,
        mixing,
        scores,
        k * between[:, :, -1, :, None],
        kept[:, :, -1:],
    )
    outputs = []
    for query, key, value, mix, score, written, decay in zip(
        *(x.unbind(1) for x in rows), strict=True
    ):
        news = torch.bmm(mix, torch.baddbmm(value, key, state, alpha=-1) if erase else value)
        outputs.append(torch.bmm(query, state).baddbmm_(score, news))
        state = (state * decay).baddbmm_(written.mT, news)
    return torch.cat(outputs, dim=1).unflatten(1, (-1, q.shape[3]))[:, :length], state


def _chunks(x: Tensor, size: int) -> Tensor:
    """[rows, tokens, ...] to [rows, chunks, size, ...]. Zeros neither write nor decay."""
    if spare := -x.shape[1] % size:
        x = pad(x, (0, 0) * (x.ndim - 2) + (0, spare))
    return x.unflatten(1, (-1, size))


def _floor(dtype: torch.dtype) -> float:
    return math.log(torch.finfo(dtype).tiny) / 4


def _exp(log_decay: Tensor) -> Tensor:
    """Decays, with the negligible ones at zero: their products are denormal, and slow on a CPU."""
    floor = _floor(log_decay.dtype)
    return nn.functional.threshold(log_decay.clamp(floor, 0).exp(), 2 * math.exp(floor), 0)


def _check(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None
) -> None:
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or 0 in (*q.shape, *k.shape, *v.shape)
        or not k.shape[:3] == v.shape[:3] == log_decay.shape == beta.shape
        or q.shape[1] % k.shape[1]
        or (len(q), *q.shape[2:]) != (len(k), *k.shape[2:])
    ):
        raise FovealError(
            "q, k and v must be [batch, heads, tokens, width], the gates [batch, heads, tokens], "
            "and q's heads a multiple of the others'; got "
            + ", ".join(str(list(x.shape)) for x in (q, k, v, log_decay, beta))
        )
    shape = [*k.shape[:2], k.shape[3], v.shape[3]]
    if state is not None and list(state.shape) != shape:
        raise FovealError(f"state must be {shape} for these inputs, not {list(state.shape)}")


class DeltaGates(nn.Module):
    """log a = -A softplus(w·x + c) and β = σ(w'·x + c'), for each head."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.project = nn.Linear(dim, 2 * num_heads)
        self.log_rate = nn.Parameter(torch.zeros(num_heads))
        rates = torch.logspace(-3, -1, num_heads)
        with torch.no_grad():
            self.project.weight.zero_()
            self.project.bias.copy_(torch.cat([rates.expm1().log(), torch.zeros(num_heads)]))

    def forward(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] to [batch, heads, tokens, 2]: log a and β."""
        decay, write = self.project(x).mT.chunk(2, dim=1)
        return torch.stack([-self.log_rate.exp()[:, None] * softplus(decay), write.sigmoid()], -1)
