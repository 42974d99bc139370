"""Inference-time methods. docs/methods.md lists them."""

from foveal.decode.eagle import Drafter
from foveal.decode.eagle_training import Drift, Recording, measure_drift, train_drafter
from foveal.decode.generation import speculate

__all__ = ["Drafter", "Drift", "Recording", "measure_drift", "speculate", "train_drafter"]
