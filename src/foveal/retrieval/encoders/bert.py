"""BERT, RoBERTa and XLM-RoBERTa."""

from typing import Any

import numpy as np

from foveal.retrieval.encoders.parts import Floats, Linear, Mlp, Norm, Tensors, attend


class Bert:
    def __init__(self, config: dict[str, Any], tensors: Tensors) -> None:
        self._tensors = tensors
        self._first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
        self.max_tokens: int = config["max_position_embeddings"] - self._first_position
        self._norm = Norm(tensors, "embeddings.LayerNorm", config["layer_norm_eps"])
        # The kernels' MLP is gated. A second input that is always one makes it a plain one, and
        # that wasted product costs less than GELU would in NumPy.
        shape = config["intermediate_size"], config["hidden_size"]
        one = Linear(np.zeros(shape, np.float32), np.ones(shape[0], np.float32))
        names = [f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])]
        self._layers = [_Layer(config, tensors, name, one) for name in names]

    def __call__(self, ids: list[int], wanted: int) -> Floats:
        """The last states of the first `wanted` tokens."""
        positions = slice(self._first_position, self._first_position + len(ids))
        x = self._tensors.read("embeddings.word_embeddings.weight", ids)
        x += self._tensors.read("embeddings.position_embeddings.weight", positions)
        x += self._tensors.read("embeddings.token_type_embeddings.weight", 0)
        x = self._norm(x)
        for layer in self._layers:
            x = layer(x, wanted if layer is self._layers[-1] else len(ids))
        return x


class _Layer:
    def __init__(self, config: dict[str, Any], tensors: Tensors, name: str, one: Linear) -> None:
        self._heads, epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._query, self._key, self._value = (
            tensors.linear(f"{name}.attention.self.{part}") for part in ("query", "key", "value")
        )
        self._output = tensors.linear(f"{name}.attention.output.dense")
        self._attention_norm = Norm(tensors, f"{name}.attention.output.LayerNorm", epsilon)
        gate, down = (tensors.linear(f"{name}.{x}.dense") for x in ("intermediate", "output"))
        self._mlp = Mlp(gate, one, down)
        self._output_norm = Norm(tensors, f"{name}.output.LayerNorm", epsilon)

    def __call__(self, x: Floats, wanted: int) -> Floats:
        projected = self._query(x[:wanted]), self._key(x), self._value(x)
        mixed = self._output(attend(*(y.reshape(len(y), self._heads, -1) for y in projected)))
        mixed += x[:wanted]
        x = self._attention_norm(mixed)
        return self._output_norm(self._mlp(x, x))
