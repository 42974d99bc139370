"""Inference-time methods. docs/methods.md lists them."""

from foveal.decode.diffusion.sampler import DiffusionOutput, DiffusionSampler
from foveal.hf.denoiser import Denoiser

__all__ = ["Denoiser", "DiffusionOutput", "DiffusionSampler"]
