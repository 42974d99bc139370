"""Undoes what llama.cpp's converter does to the order and the values of a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foveal.errors import FovealError
from foveal.loading.gguf.architectures import Architecture
from foveal.loading.gguf.metadata import Metadata

Array = NDArray[Any]


@dataclass(frozen=True)
class Change:
    """Rows and columns move as whole blocks, so nothing is rounded."""

    rows: Array | None = None  # For each row, the stored one that it is. Some may repeat.
    columns: Array | None = None  # The same, for equal parts of a row.
    values: Callable[[Array], Array] | None = None  # Only for float32.

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.rows is None else (int(self.rows.max()) + 1, *shape[1:])

    def apply(self, stored: Array) -> Array:
        """stored: float32 values, or uint8 [rows, the bytes of a row]"""
        if self.rows is not None:
            stored = stored[self.rows]
        if self.columns is not None:
            parts = stored.reshape(len(stored), len(self.columns), -1)
            stored = parts.take(self.columns, axis=1).reshape(stored.shape)
        return self.values(stored) if self.values else stored


def change_of(name: str, architecture: Architecture, config: Any, keys: Metadata) -> Change:
    """`name` is transformers', without "model.layers.N."."""
    change = Change()
    if name.startswith("linear_attn."):
        change = _value_heads(name.split(".")[1], config, keys.size("ssm.group_count"))
    elif name.endswith("norm.weight") and architecture.offsets_gains:
        change = Change(values=lambda gains: gains - 1)
    elif architecture.interleaves_rope and name.startswith(("self_attn.q_", "self_attn.k_")):
        # The file has each RoPE pair side by side; transformers has them half a head apart.
        heads = config.num_attention_heads if ".q_" in name else config.num_key_value_heads
        pairs = np.arange(heads * config.head_dim).reshape(heads, -1, 2)
        change = Change(rows=pairs.swapaxes(1, 2).ravel())
    return replace(change, values=_log_rates) if name.endswith(".A_log") else change


def _log_rates(rates: Array) -> Array:
    if not (rates < 0).all():
        raise FovealError("a tensor 'ssm_a' holds a rate that is not negative")
    logarithms: Array = np.log(-rates.astype(np.float64)).astype(np.float32)
    return logarithms


def _value_heads(part: str, config: Any, stored_key_heads: int) -> Change:
    """In a file, value heads take the key heads in turn. In transformers, neighbours share one."""
    count = config.linear_num_value_heads
    if config.linear_num_key_heads == stored_key_heads:
        key_heads = np.arange(stored_key_heads)
        value_heads = np.arange(count).reshape(-1, stored_key_heads).T.ravel()
        columns = value_heads if count > stored_key_heads else None
    else:  # The config gives each value head its own key head, so that no column need move.
        key_heads, value_heads = np.arange(count) % stored_key_heads, np.arange(count)
        columns = None
    queries = _channels(key_heads, config.linear_key_head_dim)
    values = _channels(value_heads, config.linear_value_head_dim)
    key_size = stored_key_heads * config.linear_key_head_dim
    convolved = np.concatenate([queries, key_size + queries, 2 * key_size + values])
    rows = {"in_proj_qkv": convolved, "conv1d": convolved, "in_proj_z": values}
    rows |= dict.fromkeys(("in_proj_a", "in_proj_b", "dt_bias", "A_log"), value_heads)
    return Change(columns=columns) if part == "out_proj" else Change(rows.get(part))


def _channels(heads: Array, size: int) -> Array:
    channels: Array = (heads[:, None] * size + np.arange(size)).ravel()
    return channels
