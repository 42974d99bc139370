"""Inference-time methods. docs/methods.md lists them."""

from foveal.decode.exits import EarlyExit, ExitResult

__all__ = ["EarlyExit", "ExitResult"]
