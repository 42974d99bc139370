"""A converted copy of a model, ready to be trained."""

import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from foveal.hf.converted import Recipe, learned
from foveal.hf.mixers import heads_of, layers_of, twin, unsupported, watch_attention
from foveal.nn.attention import Attention
from foveal.nn.causal import State
from foveal.nn.hybrid import GatedDeltaNet

_PROBE = 32  # Tokens


def make_student(teacher: PreTrainedModel, recipe: Recipe, sample: Tensor) -> PreTrainedModel:
    """It shares every frozen weight with the teacher. `sample` is real tokens, [batch, tokens]."""
    _check_faithful(teacher, sample[:1, :_PROBE])
    student = recipe.apply(twin(teacher)).requires_grad_(False)
    for layer, (x, _) in zip(layers_of(student), watch_attention(teacher, sample), strict=True):
        if isinstance(layer, GatedDeltaNet):  # Its projections learn, and the teacher's must not.
            layer.heads = copy.deepcopy(layer.heads)
        if callable(calibrate := getattr(layer, "calibrate", None)):
            calibrate(x)
    for tensor in learned(student).values():
        tensor.requires_grad_(isinstance(tensor, nn.Parameter))
    return student


@torch.no_grad()
def _check_faithful(teacher: PreTrainedModel, ids: Tensor) -> None:
    """Names do not show all that attention does, such as layers without RoPE or scaling far on."""
    heads = heads_of(teacher)
    for start in (0, max(getattr(teacher.config, "max_position_embeddings", 0) - _PROBE, 0)):
        for number, (x, expected) in enumerate(watch_attention(teacher, ids, start)):
            try:
                error = (Attention(heads[number])(x, State((start,), {}))[0] - expected).norm()
            except RuntimeError:  # Such as a norm over all heads at once.
                error = torch.inf
            if not error <= 1e-3 * expected.norm():
                raise unsupported(teacher, f"layer {number} does more than Llama's attention does")
