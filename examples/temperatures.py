"""Plans temperatures for pass@K at each budget, and shows what mixing gains on held-out questions.

The counts are synthetic, or a file of JSON lines with the keys id, temperature, n and c.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from foveal.decode import plan_temperatures

Counts = tuple[np.ndarray, np.ndarray, np.ndarray]  # Correct, total and temperatures.


def synthetic(peaks: list[float], questions: int, samples: int) -> Counts:
    """Groups of questions of any difficulty, each of which is solved only near its peak."""
    rng, temperatures = np.random.default_rng(0), np.arange(1, 11) / 5
    heights = 10 ** rng.uniform(-2.5, -0.3, (questions, 1))
    distances = temperatures - np.resize(peaks, (questions, 1))
    correct = rng.binomial(samples, heights * np.exp(-((distances / 0.25) ** 2) / 2))
    return correct, np.full_like(correct, samples), temperatures


def read(path: Path) -> Counts:
    rows = [json.loads(line) for line in path.read_text().splitlines() if line]
    cells = {(row["id"], row["temperature"]): (row["c"], row["n"]) for row in rows}
    questions, temperatures = dict.fromkeys(q for q, _ in cells), sorted({t for _, t in cells})
    table = np.array([[cells[question, t] for t in temperatures] for question in questions])
    return table[..., 0], table[..., 1], np.array(temperatures)


def plot(budgets: list[int], curves: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(curves), 3), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axes, (name, rates) in zip(panels, curves.items(), strict=True):
        axes.semilogx(budgets, rates[:, 0], "o-", base=2, label="Best single temperature")
        axes.semilogx(budgets, rates[:, 1], "x--", base=2, label="Best mixture")
        axes.set(title=name, xlabel="K")
    panels[0].set_ylabel("Held-out pass@K")
    panels[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=Path)
    parser.add_argument("--least", type=float, default=0, help="drop questions never this likely")
    parser.add_argument("--budgets", type=int, nargs="+", default=[4**i for i in range(6)])
    parser.add_argument("--questions", type=int, default=300)
    parser.add_argument("--samples", type=int, default=1500)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    groups = {"One group": [0.8], "Two groups": [0.4, 1.6]}
    studies = {name: synthetic(at, args.questions, args.samples) for name, at in groups.items()}
    if args.counts:
        studies = {args.counts.stem: read(args.counts)}

    curves = {}
    for name, (correct, total, temperatures) in studies.items():
        kept = (correct / total).max(1) >= args.least
        counts = correct[kept], total[kept], temperatures
        plans = [plan_temperatures(*counts, budget=budget) for budget in args.budgets]
        print(f"\n{name}: {kept.sum()} questions\n| K | Temperature | Mixture ", end="")
        print("| Single | Uniform | Mixed | Single, held out | Mixed, held out | Gain |")
        for budget, plan in zip(args.budgets, plans, strict=True):
            mixture = ", ".join(f"{count} at {t:g}" for t, count in plan.mixture.items())
            fitted = plan.pass_single, plan.pass_uniform, plan.pass_mixture
            rates = (*fitted, plan.held_out_single, plan.held_out_mixture)
            print(f"| {budget} | {plan.temperature:g} | {mixture} | ", end="")
            print(*(f"{r:.3f}" for r in rates), sep=" | ", end=" | ")
            print(f"{plan.gain:.3f} ± {plan.gain_error:.3f} |")
        curves[name] = np.array([(plan.held_out_single, plan.held_out_mixture) for plan in plans])
    if args.plot:
        plot(args.budgets, curves, args.plot)


if __name__ == "__main__":
    main()
