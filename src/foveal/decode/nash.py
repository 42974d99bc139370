"""Best-of-Nash and Nash Mirror Descent, from "Inference-Time Nash Alignment" (arXiv 2609.08082).

Pairwise preferences can be cyclic, so that no response is best. Both methods find a mixture of
sampled responses that no response beats more than half the time.

`preferences[i][j]` is the probability that response i beats response j when it is shown first.
Averaging the two orders is ours, and the optimistic step of mirror descent is reconstructed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from foveal.decode.arrays import Floats, as_floats
from foveal.decode.games import Judge, equilibrium, judged, margins_of
from foveal.decode.judges import RewardModel, check_causal
from foveal.errors import FovealError
from foveal.hf.tokenizer import TransformersTokenizer
from foveal.nn.precision import wide_type
from foveal.ops.checks import check_count
from foveal.text.chat import encode_chat


@dataclass(frozen=True, eq=False)
class NashResult:
    response: str  # Drawn from the mixture.
    responses: list[str]  # The distinct samples.
    mixture: Floats  # [responses]
    preferences: Floats  # [responses, responses], as the judge gave them.


def best_of_nash(preferences: ArrayLike | Tensor) -> Any:
    """An equilibrium [n] of preferences [n, n], by linear programming.

    It is a tensor for a tensor, and otherwise an array. Sample from it: its argmax can be beaten.
    """
    return _like(preferences, equilibrium(preferences))


def nash_mirror_descent(
    preferences: ArrayLike | Tensor, *, beta: float = 1.0, steps: int = 500
) -> Any:
    """An approximate equilibrium, as `best_of_nash` returns it, by optimistic self-play.

    beta: the weight of the KL penalty on each step; a smaller one takes longer steps
    """
    from scipy.special import softmax

    if not isinstance(beta, (float, Real)) or not 0 < beta < math.inf:
        raise FovealError(f"beta must be a positive number, not {beta!r}")
    check_count("steps", steps, 1)
    margins = margins_of(preferences)
    anchor, total = np.zeros((2, len(margins)))
    mixture = softmax(anchor)
    for _ in range(steps):
        step = margins @ mixture / beta
        anchor += step
        mixture = softmax(anchor + step)  # Guesses that the next step will be like this one.
        total += mixture
    return _like(preferences, total / steps)


def duality_gap(preferences: ArrayLike | Tensor, mixture: ArrayLike | Tensor) -> float:
    """Twice the margin over one half by which the best reply beats the mixture; from 0 to 1."""
    margins = margins_of(preferences)
    return max(0.0, 2 * float((margins @ _mixture(mixture, len(margins))).max()))


def generate_nash(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str,
    judge: Judge,
    *,
    samples: int = 8,
    solver: Callable[[Floats], Any] = best_of_nash,
    **options: Any,
) -> NashResult:
    """Samples responses to a user's message, judges every ordered pair and draws from the mixture.

    judge: takes the prompt and two lists of responses, and returns each first one's chance to win
    options: for `generate`. All draws use PyTorch's generator, so `set_seed` repeats them.
    """
    check_causal(model)
    check_count("samples", samples, 1)
    if not isinstance(prompt, str):
        raise FovealError(f"prompt must be one text, not {type(prompt).__name__}")
    if isinstance(judge, (PreTrainedModel, RewardModel)) or not callable(judge):
        raise FovealError(
            "judge must be a function of a prompt and two lists of responses; "
            "give a chat model as ChatJudge(model, its_tokenizer)"
        )
    if not callable(solver):
        raise FovealError(f"solver must be a function, such as nash_mirror_descent, not {solver!r}")
    if "num_return_sequences" in options or not options.get("do_sample", True):
        raise FovealError("responses are always sampled; give their number as samples=")
    prompt_ids = encode_chat(TransformersTokenizer(tokenizer), [("user", prompt)])
    ids = torch.tensor([prompt_ids], device=model.device)
    options |= {"do_sample": True, "num_return_sequences": samples, "tokenizer": tokenizer}
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    options.setdefault("pad_token_id", pad)  # A special token, which decoding drops.
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)  # type: ignore[operator]
    sequences = output if isinstance(output, Tensor) else output.sequences
    texts = tokenizer.batch_decode(sequences[:, ids.shape[1] :], skip_special_tokens=True)
    responses = list(dict.fromkeys(texts))  # Copies change no equilibrium, and cost judgements.
    preferences = judged(judge, prompt, responses)
    mixture = _mixture(solver(preferences), len(responses))
    drawn = int(torch.multinomial(torch.from_numpy(mixture), 1))
    return NashResult(responses[drawn], responses, mixture, preferences)


def _mixture(values: object, count: int) -> Floats:
    weights = as_floats("a mixture", values)
    if weights.shape != (count,) or weights.min() < 0 or abs(weights.sum() - 1) > 0.01:
        raise FovealError(f"a mixture must be {count} probabilities that sum to 1")
    weights /= weights.sum()
    return weights


def _like(preferences: object, mixture: Floats) -> Any:
    if not isinstance(preferences, Tensor):
        return mixture
    dtype = wide_type(preferences)
    return torch.from_numpy(mixture).to(preferences.device, dtype)
