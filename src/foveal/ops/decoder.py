"""Runs C++ blocks on tensors: a padded batch is one span, with rows, a mask and positions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from foveal.host.index import HostIndex
from foveal.host.stats import AttentionStats
from foveal.ops.index import KVIndex
from foveal.ops.native import address, lib

# Vectors in one pass: enough to reuse each weight, few enough to bound the scratch memory.
CHUNK = 512
_TORCH_THREADS = 0  # As a thread count, it stands for PyTorch's own team.


class Lookahead(Protocol):
    def __call__(
        self, layer: int, indexes: list[KVIndex], hidden: Tensor, cos: Tensor, sin: Tensor
    ) -> None:
        """Called before each layer of a decoding step, with that layer's input."""


class LayerMemory(Protocol):
    """What a layer keeps of earlier tokens. It is used as a `HostIndex` is."""

    length: int

    @property
    def handle(self) -> lib.Index | lib.RecurrentState: ...

    def reserve(self, length: int) -> None: ...

    def widen(self) -> None: ...


@dataclass(frozen=True)
class Inputs:
    """Of one call. The caller has checked every shape, which C++ trusts."""

    hidden: Tensor  # float32 [batch, tokens, hidden_size]
    # One for each layer, all of one length. It is None if the layer reads another's.
    memories: list[LayerMemory | None]
    positions: Tensor  # [batch or 1, tokens]
    key_mask: Tensor | None  # bool [batch, earlier tokens + tokens]
    ropes: list[tuple[Tensor, float]]  # Each set's frequencies and attention factor.
    layer_rows: Tensor | None  # [batch, tokens, layers, size], if each layer has an embedding.
    outputs: int  # For how many of the last tokens a result is wanted.


@dataclass(frozen=True)
class Finished:
    """A layer that has just run on a chunk of tokens."""

    layer: int
    query: Tensor  # [batch, heads, tokens, head_dim]
    attended: Tensor  # Likewise.
    hidden: Tensor  # Its output, which the next layer overwrites.


@dataclass
class LayerObservers:
    """What to call between layers, for each chunk of tokens. Every result must be wanted."""

    num_heads: int
    # By layer, functions of its input, which the layer then overwrites.
    on_input: dict[int, list[Callable[[Tensor], None]]] = field(default_factory=dict)
    on_finished: Callable[[Finished], None] | None = None  # Only if each layer has an index.

    def __bool__(self) -> bool:
        return bool(self.on_input or self.on_finished)


def run_decoder(
    model: lib.Model,
    inputs: Inputs,
    threshold: float,
    stats: AttentionStats,
    observers: LayerObservers,
) -> Tensor:
    """Adds the tokens to each memory. Returns the wanted last hidden states, normalised."""
    batch, tokens, hidden_size = inputs.hidden.shape
    memories = [memory for memory in inputs.memories if memory is not None]
    length = memories[0].length
    for memory in memories:
        if isinstance(memory, HostIndex):  # At once, since growing copies it.
            memory.reserve(length + tokens)
    arrays = [x.detach().to("cpu", torch.float32, copy=True).contiguous() for x, _ in inputs.ropes]
    ropes = [
        lib.Rope(address(x), len(x), y) for x, (_, y) in zip(arrays, inputs.ropes, strict=True)
    ]
    all_positions = inputs.positions.to("cpu", torch.float32).expand(batch, -1)

    outputs, size = [], max(CHUNK // batch, 1)
    for first in range(0, tokens, size):
        start, count = length + first, min(size, tokens - first)
        chunk, wanted = (
            slice(first, first + count),
            min(max(first + count + inputs.outputs - tokens, 0), count),
        )
        positions = all_positions[:, chunk].contiguous()
        mask = None if inputs.key_mask is None else inputs.key_mask[:, : start + count].contiguous()
        for memory in memories:
            memory.reserve(start + count)
        span = lib.Span(
            _handles(inputs), batch, start, count, wanted, ropes, address(positions), address(mask)
        )
        out = inputs.hidden.new_empty(batch * wanted, hidden_size)
        step = lib.ForwardPass(model, [span], [], threshold, bool(observers), out.numpy())
        hidden = torch.from_numpy(step.hidden()).view(batch, count, hidden_size)
        hidden.copy_(inputs.hidden[:, chunk])
        if inputs.layer_rows is not None:
            rows = inputs.layer_rows[:, chunk]
            torch.from_numpy(step.layer_inputs()).view(rows.shape).copy_(rows)
        if observers:
            _run_observed(step, hidden, inputs, observers)
        _run_until(step, len(inputs.memories), inputs)
        stats.add(*step.counts())
        for memory in memories:
            memory.length = start + count
        outputs.append(out.view(batch, wanted, hidden_size))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _handles(inputs: Inputs) -> list[lib.Index | lib.RecurrentState | None]:
    return [None if memory is None else memory.handle for memory in inputs.memories]


def _run_observed(
    step: lib.ForwardPass, hidden: Tensor, inputs: Inputs, observers: LayerObservers
) -> None:
    """Runs the layers as far as any is observed. `hidden` is a view of the pass's own states."""
    batch, count, _ = hidden.shape
    every_layer = range(len(inputs.memories))
    for layer in every_layer if observers.on_finished else sorted(observers.on_input):
        if layer in observers.on_input:
            _run_until(step, layer, inputs)
            for observe in observers.on_input[layer]:
                observe(hidden)
        if observers.on_finished:
            index = inputs.memories[layer]
            assert isinstance(index, HostIndex)
            observed = hidden.new_empty(2, batch, count, observers.num_heads, index.shape.head_dim)
            _run_until(step, layer + 1, inputs, observed)
            index.length += count
            query, attended = observed.transpose(2, 3)
            observers.on_finished(Finished(layer, query, attended, hidden))


def _run_until(
    step: lib.ForwardPass, stop: int, inputs: Inputs, observed: Tensor | None = None
) -> None:
    """Runs the layers before `stop`, and widens each memory whose rows overflow on the way."""
    while overflow := step.run(stop, _TORCH_THREADS, address(observed)):
        span, layer = overflow
        memory = inputs.memories[layer]
        assert memory is not None
        memory.widen()
        step.set_caches(span, _handles(inputs))
