"""What a `Session` may be told about steering an answer, or choosing it among several."""

import inspect
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from foveal.decode.games import Judge
from foveal.errors import FovealError
from foveal.settings import MAX_SAMPLES

Scorer = Callable[[list[str], list[str]], Any]


@dataclass(frozen=True)
class Steering:
    """Keeps the `top_k` likeliest tokens. Where their entropy reaches `threshold` nats, each one's
    logit gains `weight` times the reward of the answer that would end with it.

    reward: takes lists of questions and of unfinished answers, and returns a value for each
    """

    reward: Scorer
    _: KW_ONLY
    threshold: float = 1.0
    weight: float = 1.0
    top_k: int = 10

    def __post_init__(self) -> None:
        _check_reward(self.reward)
        check_gate(self.threshold, self.weight)
        if type(self.top_k) is not int or self.top_k < 2:
            raise FovealError(f"top_k must be a whole number from 2 up, not {self.top_k!r}")


@dataclass(frozen=True)
class BestOf:
    """Draws the answer from the Nash mixture of so many `samples`, or takes the best by `reward`.

    judge: takes the question and two lists of answers, and returns each first one's chance to win.
        Without one, the model that answers also judges.
    """

    samples: int
    _: KW_ONLY
    judge: Judge | None = None
    reward: Scorer | None = None

    def __post_init__(self) -> None:
        if type(self.samples) is not int or not 1 <= self.samples <= MAX_SAMPLES:
            wanted = f"a whole number of samples from 1 to {MAX_SAMPLES}"
            raise FovealError(f"best_of takes {wanted}, not {self.samples!r}")
        if self.judge is not None and self.reward is not None:
            raise FovealError("a judge and a reward exclude each other; give one")
        if self.reward is not None:
            _check_reward(self.reward)
        if self.judge is not None and not _takes(self.judge, 3):
            raise FovealError(
                "judge must be a function of a question and two lists of answers, such as a "
                "ChatJudge; give a RewardModel as reward="
            )


def check_gate(threshold: float, weight: float) -> None:
    if not isinstance(threshold, (float, Real)) or not threshold >= 0:
        raise FovealError(f"threshold is an entropy of at least 0 nats, not {threshold!r}")
    if not isinstance(weight, (float, Real)) or not math.isfinite(weight):
        raise FovealError(f"weight must be a finite number, not {weight!r}")


def _check_reward(reward: object) -> None:
    if not _takes(reward, 2):
        raise FovealError(
            "a reward must be a function of two lists, of questions and of answers; "
            "give a classifier as RewardModel(model, its_tokenizer)"
        )


def _takes(function: object, count: int) -> bool:
    """So that a mistake shows before the documents are read, and not minutes later."""
    if not callable(function) or hasattr(function, "can_generate"):  # A transformers model.
        return False
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Compiled functions may have no signature.
        pass
    return True
