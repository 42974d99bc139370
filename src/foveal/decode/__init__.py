"""Inference-time methods. docs/decoding.md lists them."""

from foveal.decode.diffusion.sampler import DiffusionOutput, DiffusionSampler
from foveal.decode.eagle import Drafter
from foveal.decode.eagle_training import Drift, Recording, measure_drift, train_drafter
from foveal.decode.exits import EarlyExit, ExitResult
from foveal.decode.generation import speculate
from foveal.decode.judges import ChatJudge, RewardModel
from foveal.decode.nash import best_of_nash, duality_gap, generate_nash, nash_mirror_descent
from foveal.decode.steering import JunctionSteering
from foveal.decode.temperatures import plan_temperatures
from foveal.hf.denoiser import Denoiser

__all__ = [
    "ChatJudge",
    "Denoiser",
    "DiffusionOutput",
    "DiffusionSampler",
    "Drafter",
    "Drift",
    "EarlyExit",
    "ExitResult",
    "JunctionSteering",
    "Recording",
    "RewardModel",
    "best_of_nash",
    "duality_gap",
    "generate_nash",
    "measure_drift",
    "nash_mirror_descent",
    "plan_temperatures",
    "speculate",
    "train_drafter",
]
