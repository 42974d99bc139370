from .diffusion.hf import Denoiser
from .diffusion.sampler import DiffusionOutput, DiffusionSampler
from .eagle.drafter import Drafter
from .eagle.training import Drift, Recording, measure_drift, train_drafter
from .exits.model import EarlyExit
from .exits.walk import ExitResult
from .generation import speculate
from .judges import ChatJudge, RewardModel
from .nash import best_of_nash, duality_gap, generate_nash, nash_mirror_descent
from .options import BestOf, Steering
from .steering import JunctionSteering
from .temperatures import plan_temperatures

__all__ = [
    "BestOf",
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
    "Steering",
    "best_of_nash",
    "duality_gap",
    "generate_nash",
    "measure_drift",
    "nash_mirror_descent",
    "plan_temperatures",
    "speculate",
    "train_drafter",
]
