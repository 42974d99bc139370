"""Compares ways to choose among responses under noisy, cyclic preferences, or answers --ask."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit
from transformers import AutoTokenizer, set_seed

import foveal
from foveal.decode import ChatJudge, best_of_nash, duality_gap, generate_nash, nash_mirror_descent


def highest_win_rate(preferences: np.ndarray) -> Any:
    return np.eye(len(preferences))[(preferences - preferences.T).sum(1).argmax()]


METHODS: dict[str, Callable[[np.ndarray], Any]] = {
    "Uniform": lambda preferences: np.full(len(preferences), 1 / len(preferences)),
    "Highest mean win rate": highest_win_rate,
    "Best-of-Nash": best_of_nash,
    **{f"Mirror descent, β = {b}": partial(nash_mirror_descent, beta=b) for b in (0.125, 1, 4)},
}


def draw(rng: np.random.Generator, size: int, cycles: float, noise: float) -> list[np.ndarray]:
    """True preferences, and a judge's, whose log-odds have Gaussian noise in each order.

    Each response has a quality, and a style on a circle that beats the half-circle behind it.
    """
    quality, style = rng.normal(size=size), rng.uniform(0, 2 * np.pi, size)
    odds = quality[:, None] - quality + cycles * np.sin(style[:, None] - style)
    return [expit(odds), expit(odds + noise * rng.normal(size=odds.shape))]


def compare(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(args.seed)
    games = {
        size: [draw(rng, size, args.cycles, args.noise) for _ in range(args.games)]
        for size in args.sizes
    }
    print("Duality gap under the true preferences, mean ± standard error")
    print(f"| Method | {' | '.join(f'N = {size}' for size in games)} |")
    for name, method in METHODS.items():
        gaps = np.array(
            [[duality_gap(true, method(seen)) for true, seen in some] for some in games.values()]
        )
        cells = (f"{row.mean():.3f} ± {row.std(ddof=1) / len(row) ** 0.5:.3f}" for row in gaps)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def ask(args: argparse.Namespace) -> None:
    model, tokenizer = foveal.load(args.model), AutoTokenizer.from_pretrained(args.model)
    set_seed(args.seed)
    judge = ChatJudge(model, tokenizer)
    result = generate_nash(
        model, tokenizer, args.ask, judge, samples=args.samples, max_new_tokens=args.tokens
    )
    for weight, response in zip(result.mixture, result.responses, strict=True):
        print(f"{weight:.2f} {response!r}")
    print(f"\nThe row's chance to win, when shown first\n{result.preferences.round(2)}")
    print(f"\n{result.response}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=200)
    parser.add_argument("--sizes", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--cycles", type=float, default=2.0, help="0 is a Bradley-Terry model")
    parser.add_argument("--noise", type=float, default=0.5)
    parser.add_argument("--ask", metavar="PROMPT", help="the model answers, and judges itself")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    (ask if args.ask else compare)(args)


if __name__ == "__main__":
    main()
