"""Methods for contexts, experts and examples that outgrow memory. docs/methods.md lists them."""

from foveal.hf.frames import enable_frames
from foveal.memory.experts import SpAc, offload_experts
from foveal.memory.forecast import Forecast, prefetch, train_forecast
from foveal.memory.frames import FrameMemory
from foveal.memory.induce import ExampleMemory

__all__ = [
    "ExampleMemory",
    "Forecast",
    "FrameMemory",
    "SpAc",
    "enable_frames",
    "offload_experts",
    "prefetch",
    "train_forecast",
]
