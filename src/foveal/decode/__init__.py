"""Inference-time methods. docs/methods.md lists them."""

from foveal.decode.judges import ChatJudge, RewardModel
from foveal.decode.nash import best_of_nash, duality_gap, generate_nash, nash_mirror_descent
from foveal.decode.steering import JunctionSteering
from foveal.decode.temperatures import plan_temperatures

__all__ = [
    "ChatJudge",
    "JunctionSteering",
    "RewardModel",
    "best_of_nash",
    "duality_gap",
    "generate_nash",
    "nash_mirror_descent",
    "plan_temperatures",
]
