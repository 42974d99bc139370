"""Measures each matrix's inputs, and how far errors in it move the model's predictions.

The model runs with a probe in place of each module to round. A probe rounds its weights to int8
for one product and drops them again, so no copy of the model is ever in memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from foveal.errors import FovealError
from foveal.hf.packed.kinds import expert_biases, expert_layout, is_scaled_table, table_scale
from foveal.loading.int4.matrices import Matrix
from foveal.loading.int4.moments import InputMoments
from foveal.loading.widening import widen_the_rest
from foveal.ops.packed import apply_gate, linear, quantize
from foveal.progress import Step

# The pass with gradients holds several copies of its logits, so it takes only these.
_GRADIENT_ROWS, _GRADIENT_TOKENS = 3, 128
_GROUP = 32  # Weights that share a scale.
_BACKWARD_COST = 3  # Of a matrix's second forward product and its backward one, against its first.


def measure(
    model: Any, found: dict[str, list[Matrix]], ids: Tensor, on_product: Callable[[Matrix], None]
) -> None:
    """Sets the `moments` and `sensitivity` of the matrices, and widens the model's other tensors.

    ids: [rows, tokens]
    on_product: called after each use of a matrix
    """
    recorder = _Recorder(on_product)
    matrices = {matrix for own in found.values() for matrix in own}
    tables = [
        own[0] for path, own in found.items() if isinstance(model.get_submodule(path), nn.Embedding)
    ]
    layers = sum(x.weight.numel() for x in matrices if not x.is_head and x not in tables)
    head = sum(x.weight.numel() for x in matrices if x.is_head)
    originals = {path: model.get_submodule(path) for path in found}
    try:
        for path, module in originals.items():
            model.set_submodule(path, _probe_for(module, found[path], recorder))
        widen_the_rest(model)
        with (
            recorder.step("Measuring the weights", layers),
            torch.no_grad(),
            suppress(_HeadReachedError),
        ):
            model(input_ids=ids, use_cache=False)
        work = (1 + _BACKWARD_COST) * layers + _BACKWARD_COST * head
        with (
            recorder.step("Measuring their effects", work),
            torch.enable_grad(),
            _recomputing_layers(model),
        ):
            logits = model(
                input_ids=ids[:_GRADIENT_ROWS, :_GRADIENT_TOKENS], use_cache=False
            ).logits
            logits.backward(_fisher_sample(logits.detach()), inputs=[recorder.anchor])
    finally:
        for path, module in originals.items():
            model.set_submodule(path, module)


@contextmanager
def _recomputing_layers(model: nn.Module) -> Iterator[None]:
    """Keeps one layer's activations at a time. All of them can outweigh the float32 model.

    transformers' own switch for this works only in training mode, which would add dropout.
    """
    layers = [x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _fisher_sample(logits: Tensor) -> Tensor:
    """A random vector for each position, whose covariance is the KL's Hessian, diag(p) - p pᵀ."""
    p = logits.float().softmax(-1)
    signs = torch.empty_like(p).bernoulli_(generator=torch.Generator().manual_seed(0))
    sample = signs.mul_(2).sub_(1).mul_(p.sqrt())
    return sample.sub_(p.mul_(sample.sum(-1, keepdim=True)))


class _HeadReachedError(Exception):
    """Ends the pass that measures inputs, since nothing needs its logits."""


class _Recorder:
    """Does the probes' products, and records in each `Matrix` what they show."""

    def __init__(self, on_product: Callable[[Matrix], None]) -> None:
        self.anchor = torch.zeros((), requires_grad=True)  # Makes autograd follow every product.
        self._on_product = on_product
        self._last: tuple[Tensor, InputMoments] | None = None
        self._output_energy: dict[Matrix, float] = {}
        self._step = Step("")

    @contextmanager
    def step(self, name: str, total: int) -> Iterator[None]:
        """`total` counts a weight for each forward product. Idle experts leave it unreached."""
        with Step(name, total) as self._step:
            yield
            self._step.update(total)

    def observe(self, matrix: Matrix, x: Tensor) -> None:
        """Takes the moments of x [..., inputs], in the pass without gradients."""
        if torch.is_grad_enabled() or matrix.moments:
            return
        if self._last is None or self._last[0] is not x:  # Queries, keys and values share one.
            self._last = x, InputMoments.of(_finite(x, matrix).flatten(0, -2))
        matrix.moments = self._last[1]
        if matrix.is_head:
            self._last = None
            self._on_product(matrix)
            raise _HeadReachedError

    def multiply(self, matrix: Matrix, x: Tensor) -> Tensor:
        self.observe(matrix, x)
        out: Tensor = _Product.apply(x, self.anchor, matrix, self)
        return out

    def int8_product(self, matrix: Matrix, x: Tensor, weight: Tensor, cost: int = 1) -> Tensor:
        out = linear(x, quantize(weight, "int8"))
        self._on_product(matrix)
        self._step.update(min(self._step.done + cost * weight.numel(), (self._step.total or 1) - 1))
        return out

    def record_product(self, matrix: Matrix, squared_lengths: Tensor, gradient: Tensor) -> None:
        """squared_lengths: of the inputs, [tokens]. gradient: of the outputs, [tokens, outputs]"""
        moments = matrix.moments or InputMoments.uniform(matrix.shape[1])
        by_row = squared_lengths @ _finite(gradient, matrix).square()
        by_group = by_row @ _group_energies(matrix.values())
        matrix.sensitivity += float(by_group @ _in_groups(moments.variances).sum(-1))
        self._output_energy[matrix] = float(by_row.sum())

    def record_lookup(self, matrix: Matrix, ids: Tensor, gradient: Tensor) -> None:
        """ids: [tokens]. gradient: of their rows, [tokens, inputs]"""
        squares = _finite(gradient, matrix).square()
        by_group = _group_energies(matrix.weight[ids]) * _in_groups(squares).sum(-1)
        matrix.sensitivity += float(by_group.sum())
        # A tied matrix serves as the head too, so it must keep both kinds of error small.
        if matrix.moments and (energy := self._output_energy.get(matrix)):
            variances = matrix.moments.variances + squares.sum(0) / energy
            matrix.moments = replace(matrix.moments, variances=variances)


def _in_groups(x: Tensor) -> Tensor:
    """[..., inputs] to [..., groups, 32], without any inputs that are left over."""
    groups = x.shape[-1] // _GROUP
    return x[..., : groups * _GROUP].reshape(*x.shape[:-1], groups, _GROUP)


def _group_energies(weight: Tensor) -> Tensor:
    """float32 [outputs, groups]. A weight's squared error is about proportional to this."""
    lengths: Tensor = torch.linalg.vector_norm(_in_groups(weight), dim=-1)
    return lengths.float().square()


def _finite(x: Tensor, matrix: Matrix) -> Tensor:
    if not x.sum().isfinite():
        raise FovealError(
            f"cannot round to int4: the model gives NaN or infinity at {matrix.names[0]}"
        )
    return x.float()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, matrix: Matrix, recorder: _Recorder) -> Tensor:
        ctx.matrix, ctx.recorder = matrix, recorder
        ctx.squared_lengths = torch.linalg.vector_norm(x.float(), dim=-1).square().flatten()
        return recorder.int8_product(matrix, x, matrix.values())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        matrix, recorder = ctx.matrix, ctx.recorder
        recorder.record_product(matrix, ctx.squared_lengths, gradient.flatten(0, -2))
        back = recorder.int8_product(matrix, gradient, matrix.values().T, _BACKWARD_COST - 1)
        return back, None, None, None


def _probe_for(module: nn.Module, matrices: list[Matrix], recorder: _Recorder) -> nn.Module:
    if isinstance(module, nn.Embedding):
        return _EmbeddingProbe(module, matrices[0], recorder)
    if len(matrices) == 1:
        return _LinearProbe(module, matrices[0], recorder)
    return _ExpertsProbe(module, matrices, recorder)


class _MatrixProbe(nn.Module):
    def __init__(self, module: nn.Module, matrix: Matrix, recorder: _Recorder) -> None:
        super().__init__()
        self.matrix, self.recorder = matrix, recorder
        self.out_features, self.in_features = matrix.shape
        self.bias = getattr(module, "bias", None)
        self._is_transposed = type(module) is Conv1D

    @property
    def weight(self) -> Tensor:
        """A float32 copy, for families that read the weight itself."""
        values = self.matrix.values()
        return (values.T if self._is_transposed else values).float()


class _LinearProbe(_MatrixProbe):
    def forward(self, x: Tensor) -> Tensor:
        out = self.recorder.multiply(self.matrix, x)
        return out if self.bias is None else out + self.bias


class _EmbeddingProbe(_MatrixProbe):
    def __init__(self, module: nn.Module, matrix: Matrix, recorder: _Recorder) -> None:
        super().__init__(module, matrix, recorder)
        self.scale = table_scale(module) if is_scaled_table(module) else 1.0

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.weight[ids].float() + self.recorder.anchor
        if rows.requires_grad:
            record, matrix = self.recorder.record_lookup, self.matrix
            rows.register_hook(lambda g: record(matrix, ids.flatten(), g.flatten(0, -2)))
        return rows * self.scale


class _ExpertsProbe(nn.Module):
    def __init__(self, module: nn.Module, matrices: list[Matrix], recorder: _Recorder) -> None:
        super().__init__()
        self.layout, self.biases = expert_layout(module, ["int8"] * 3), expert_biases(module)
        self.gates, self.ups, self.downs = matrices[::3], matrices[1::3], matrices[2::3]
        self.recorder = recorder

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # Every expert gets the moments of all the layer's tokens, however few choose it.
        for matrix in (*self.gates, *self.ups):
            self.recorder.observe(matrix, hidden_states)
        out, biases = torch.zeros_like(hidden_states), self.layout.split_biases(self.biases)

        def multiply(part: int, number: int, x: Tensor) -> Tensor:
            product = self.recorder.multiply((self.gates, self.ups, self.downs)[part][number], x)
            return product if self.biases is None else product + biases[part][number]

        for number in top_k_index.unique().tolist():
            token, slot = (top_k_index == number).nonzero(as_tuple=True)
            gate, up = (multiply(part, number, hidden_states[token]) for part in (0, 1))
            inner = apply_gate(self.layout.activation, gate, up)
            weighted = multiply(2, number, inner) * top_k_weights[token, slot, None]
            out.index_add_(0, token, weighted.to(out.dtype))
        return out
