"""Trainable attention layers in plain PyTorch. docs/layers.md lists them."""

from foveal.nn.attention import Attention
from foveal.nn.heads import Heads
from foveal.nn.orthros import OrthrosAttention

__all__ = ["Attention", "Heads", "OrthrosAttention"]
