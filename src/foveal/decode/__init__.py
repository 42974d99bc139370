"""Inference-time methods. docs/decoding.md lists them."""

from typing import TYPE_CHECKING, Any

from foveal.lazy import fetch

if TYPE_CHECKING:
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

# Imported on first use: every answer needs speculative decoding, but no other method.
_HOMES = {
    "ChatJudge": "foveal.decode.judges",
    "Denoiser": "foveal.hf.denoiser",
    "DiffusionOutput": "foveal.decode.diffusion.sampler",
    "DiffusionSampler": "foveal.decode.diffusion.sampler",
    "Drafter": "foveal.decode.eagle",
    "Drift": "foveal.decode.eagle_training",
    "EarlyExit": "foveal.decode.exits",
    "ExitResult": "foveal.decode.exits",
    "JunctionSteering": "foveal.decode.steering",
    "Recording": "foveal.decode.eagle_training",
    "RewardModel": "foveal.decode.judges",
    "best_of_nash": "foveal.decode.nash",
    "duality_gap": "foveal.decode.nash",
    "generate_nash": "foveal.decode.nash",
    "measure_drift": "foveal.decode.eagle_training",
    "nash_mirror_descent": "foveal.decode.nash",
    "plan_temperatures": "foveal.decode.temperatures",
    "speculate": "foveal.decode.generation",
    "train_drafter": "foveal.decode.eagle_training",
}


def __getattr__(name: str) -> Any:
    return fetch(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
