"""Trainable attention layers in plain PyTorch. docs/layers.md lists them."""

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
