"""ModernBERT: rotary positions, gated MLPs, and a window in most layers."""

from typing import Any

import numpy as np

from foveal.retrieval.encoders.parts import Floats, Mlp, Norm, Tensors, attend


class ModernBert:
    def __init__(self, config: dict[str, Any], tensors: Tensors) -> None:
        self._tensors, self._reach = tensors, config["local_attention"] // 2
        self.max_tokens: int = config["max_position_embeddings"]
        self._first_norm = Norm(tensors, "embeddings.norm", config["norm_eps"])
        self._last_norm = Norm(tensors, "final_norm", config["norm_eps"])
        self._layers = [_Layer(config, tensors, at) for at in range(config["num_hidden_layers"])]
        pairs = config["hidden_size"] // config["num_attention_heads"] // 2
        self._frequencies = {
            is_global: _theta(config, is_global) ** (-np.arange(pairs) / pairs)
            for is_global in (False, True)
        }

    def __call__(self, ids: list[int], wanted: int) -> Floats:
        """The last states of the first `wanted` tokens."""
        x = self._first_norm(self._tensors.read("embeddings.tok_embeddings.weight", ids))
        at = np.arange(len(ids))[:, None]
        window = np.where(abs(at - at.T) > self._reach, np.float32(-np.inf), np.float32(0))
        turns = {k: np.exp(1j * at * f).astype(np.complex64) for k, f in self._frequencies.items()}
        for layer in self._layers:
            count = wanted if layer is self._layers[-1] else len(ids)
            mask = None if layer.is_global or len(ids) <= self._reach else window[:, :count]
            x = layer(x, count, turns[layer.is_global][:, None], mask)
        return self._last_norm(x)


def _theta(config: dict[str, Any], is_global: bool) -> float:
    if ropes := config.get("rope_parameters"):  # As transformers 5 saves it.
        return float(ropes["full_attention" if is_global else "sliding_attention"]["rope_theta"])
    return float(config["global_rope_theta" if is_global else "local_rope_theta"])


class _Layer:
    def __init__(self, config: dict[str, Any], tensors: Tensors, number: int) -> None:
        name, width, inner = f"layers.{number}", config["hidden_size"], config["intermediate_size"]
        self._heads, epsilon = config["num_attention_heads"], config["norm_eps"]
        if kinds := config.get("layer_types"):
            self.is_global = kinds[number] == "full_attention"
        else:
            self.is_global = number % config["global_attn_every_n_layers"] == 0
        self._attention_norm = Norm(tensors, f"{name}.attn_norm", epsilon) if number else None
        # With the two channels of each rotated pair side by side, RoPE is one complex product.
        paired = np.arange(width).reshape(self._heads, 2, -1).transpose(0, 2, 1).ravel()
        self._query, self._key, self._value = (
            tensors.linear(f"{name}.attn.Wqkv", rows)
            for rows in (paired, width + paired, slice(2 * width, None))
        )
        self._output = tensors.linear(f"{name}.attn.Wo")
        self._mlp_norm = Norm(tensors, f"{name}.mlp_norm", epsilon)
        gate, up = (tensors.linear(f"{name}.mlp.Wi", slice(at, at + inner)) for at in (0, inner))
        self._mlp = Mlp(gate, up, tensors.linear(f"{name}.mlp.Wo"))

    def __call__(self, x: Floats, wanted: int, turns: Any, mask: Floats | None) -> Floats:
        normed = self._attention_norm(x) if self._attention_norm else x
        projected = self._query(normed[:wanted]), self._key(normed), self._value(normed)
        query, key, value = (y.reshape(len(y), self._heads, -1) for y in projected)
        for pairs in (query.view(np.complex64), key.view(np.complex64)):
            pairs *= turns[: len(pairs)]
        mixed = self._output(attend(query, key, value, mask))
        mixed += x[:wanted]
        return self._mlp(self._mlp_norm(mixed), mixed)
