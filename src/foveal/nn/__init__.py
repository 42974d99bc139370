"""Trainable attention layers in plain PyTorch. docs/layers.md lists them."""

from typing import TYPE_CHECKING, Any

from foveal.lazy import fetch

if TYPE_CHECKING:
    from foveal.nn.attention import Attention
    from foveal.nn.causal import State
    from foveal.nn.delta import gated_delta_rule
    from foveal.nn.frames import FrameAttention
    from foveal.nn.heads import Heads
    from foveal.nn.hybrid import GatedDeltaNet, hybrid_layers
    from foveal.nn.kernels import KernelAttention, kernel_weights
    from foveal.nn.linearized import LinearizedAttention
    from foveal.nn.mita import MiTA, mita_attention
    from foveal.nn.mosaic import MemoryMosaic
    from foveal.nn.oasis import DepthRouter, OasisStack, Softmax1Attention, softmax1
    from foveal.nn.orthros import OrthrosAttention
    from foveal.nn.sphere import SphereAttention, SphereEmbedding, sphere_points
    from foveal.nn.virtual_heads import VirtualHeadAttention

__all__ = [
    "Attention",
    "DepthRouter",
    "FrameAttention",
    "GatedDeltaNet",
    "Heads",
    "KernelAttention",
    "LinearizedAttention",
    "MemoryMosaic",
    "MiTA",
    "OasisStack",
    "OrthrosAttention",
    "Softmax1Attention",
    "SphereAttention",
    "SphereEmbedding",
    "State",
    "VirtualHeadAttention",
    "gated_delta_rule",
    "hybrid_layers",
    "kernel_weights",
    "mita_attention",
    "softmax1",
    "sphere_points",
]

# Imported on first use: `foveal.load` needs few of these modules, and not `entmax`.
_HOMES = {
    "Attention": "foveal.nn.attention",
    "DepthRouter": "foveal.nn.oasis",
    "FrameAttention": "foveal.nn.frames",
    "GatedDeltaNet": "foveal.nn.hybrid",
    "Heads": "foveal.nn.heads",
    "KernelAttention": "foveal.nn.kernels",
    "LinearizedAttention": "foveal.nn.linearized",
    "MemoryMosaic": "foveal.nn.mosaic",
    "MiTA": "foveal.nn.mita",
    "OasisStack": "foveal.nn.oasis",
    "OrthrosAttention": "foveal.nn.orthros",
    "Softmax1Attention": "foveal.nn.oasis",
    "SphereAttention": "foveal.nn.sphere",
    "SphereEmbedding": "foveal.nn.sphere",
    "State": "foveal.nn.causal",
    "VirtualHeadAttention": "foveal.nn.virtual_heads",
    "gated_delta_rule": "foveal.nn.delta",
    "hybrid_layers": "foveal.nn.hybrid",
    "kernel_weights": "foveal.nn.kernels",
    "mita_attention": "foveal.nn.mita",
    "softmax1": "foveal.nn.oasis",
    "sphere_points": "foveal.nn.sphere",
}


def __getattr__(name: str) -> Any:
    return fetch(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
