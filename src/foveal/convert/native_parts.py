"""A converted layer's tensors as the native blocks take them, with every constant folded in."""

import torch
from torch import Tensor, nn

from foveal.hf.hooks.slots import NativeParts
from foveal.models.blueprint import DELTA_EPSILON
from foveal.models.config import UnsupportedError
from foveal.models.converted import ConvertedLayer
from foveal.nn.attention import Attention
from foveal.nn.hybrid import GatedDeltaNet
from foveal.nn.linearized import LinearizedAttention
from foveal.nn.orthros import OrthrosAttention


@torch.no_grad()
def native_parts(layer: nn.Module) -> NativeParts:
    """Raises `UnsupportedError` for a layer that `foveal convert` does not make."""
    if type(layer) is Attention:
        mixer = ConvertedLayer(kind="softmax", window=layer.window, first_tokens=layer.sinks)
        return NativeParts(mixer, layer.heads, {})
    if type(layer) is OrthrosAttention:
        mixer = ConvertedLayer(kind="two_streams", window=layer.window, first_tokens=layer.sinks)
        return NativeParts(mixer, layer.heads, _query_maps(layer))
    if type(layer) is LinearizedAttention and layer.erase:
        mixer = ConvertedLayer(kind="recalling", window=layer.window, first_tokens=layer.sinks)
        return NativeParts(mixer, layer.heads, _convolution(layer) | _recall(layer))
    if type(layer) is GatedDeltaNet and layer.norm.eps == DELTA_EPSILON:
        mixer = ConvertedLayer(kind="delta", window=None, first_tokens=0)
        return NativeParts(mixer, layer.heads, _convolution(layer) | _gates(layer))
    raise UnsupportedError(f"this {type(layer).__name__} has no native layer")


def _query_maps(layer: OrthrosAttention) -> dict[str, Tensor]:
    return {
        "query_gains": torch.cat([layer.base.weight, layer.output.weight]).flatten(),
        "query_biases": torch.cat([layer.base.bias, layer.output.bias]).flatten(),
    }


def _convolution(layer: LinearizedAttention | GatedDeltaNet) -> dict[str, Tensor]:
    """One convolution of the queries, keys and values, whose centres become its bias."""
    parts = layer.q_conv, layer.k_conv, layer.v_conv
    taps = torch.cat([part.taps.flatten(1) for part in parts], dim=1).T
    centre = torch.cat([part.centre.flatten() for part in parts])
    return {"conv.weight": taps[:, None].contiguous(), "conv.bias": -centre * taps.sum(1)}


def _recall(layer: LinearizedAttention) -> dict[str, Tensor]:
    heads, gates, slopes = layer.heads, layer.gates.project, layer.mass_slope.flatten()
    share_bias = layer.share.bias + slopes * layer.mass_mean.flatten()
    mean = heads.repeat(layer.v_conv.centre[None]) + layer.value_spread * layer.far_bias
    return {
        "gates.weight": 2 * torch.cat([gates.weight, layer.share.weight]),
        "gates.bias": torch.cat([gates.bias, share_bias]),
        "gates.centre": layer.input_mean,
        "slopes": slopes,
        # The native rule divides its queries by this root.
        "recall_gains": layer.far_gain.flatten() * heads.head_dim**0.5,
        "recall_biases": mean.flatten(),
    }


def _gates(layer: GatedDeltaNet) -> dict[str, Tensor]:
    assert layer.norm.weight is not None
    return {
        "gates.weight": layer.gates.project.weight * layer.input_scale,
        "gates.bias": layer.gates.project.bias,
        "gate_proj.weight": layer.output_gate.weight * layer.input_scale,
        "gate_proj.bias": layer.output_gate.bias,
        "norm.weight": layer.norm.weight * layer.output_scale,
    }
