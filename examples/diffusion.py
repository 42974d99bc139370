"""Fills gaps in real prose with ModernBERT, and compares samplers by quality and passes.

python examples/diffusion.py --plot diffusion.png
python examples/diffusion.py --passages 2 --tokens 10 --gaps 1  # A smoke run.
"""

import argparse
import json
import random
import re
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from foveal.decode import Denoiser, DiffusionSampler
from foveal.engine.sample import reference_text

ORDERS = {"confidence": "C0", "adas": "C1", "attention": "C2"}
RULES = {
    "tokens_per_pass": "o",
    "entropy_bound": "s",
    "factor": "D",
    "min_confidence": "v",
    "dynamic_threshold": "^",
}
SETTINGS: list[tuple[Any, str, Any]] = [  # The first is the reference.
    *(("confidence", "tokens_per_pass", k) for k in (1, 3, 6, 12)),
    *(("adas", "tokens_per_pass", k) for k in (3, 6)),
    *(("attention", "tokens_per_pass", k) for k in (1, 3, 6)),
    *((order, "entropy_bound", bound) for order in ("confidence", "adas") for bound in (3, 10)),
    *((order, "factor", 3) for order in ("confidence", "adas")),
    ("confidence", "min_confidence", 0.3),
    ("attention", "dynamic_threshold", 0.3),
]
Scores = dict[str, list[float]]  # Each measure, for each passage.


def passages(tokenizer: Any, count: int, tokens: int, seed: int) -> Tensor:
    """The openings of random paragraphs of prose, between the model's special tokens."""
    paragraphs = [" ".join(text.split()) for text in reference_text().split("\n\n")]
    prose = [text for text in paragraphs if re.fullmatch(r"[A-Z][a-zA-Z ,.;-]{140}.*", text)]
    random.Random(seed).shuffle(prose)
    rows = tokenizer(prose, truncation=True, max_length=tokens).input_ids
    return torch.tensor([row for row in rows if len(row) == tokens][:count])


def gaps_in(ids: Tensor, gaps: int, width: int) -> Tensor:
    """True at one run of `width` tokens in each of `gaps` equal parts. Runs never touch."""
    hidden, part = torch.zeros_like(ids, dtype=torch.bool), (ids.shape[1] - 2) // gaps
    for row in hidden:
        for gap in range(gaps):
            start = 2 + gap * part + int(torch.randint(part - width, ()))
            row[start : start + width] = True
    return hidden


class Judge:
    """A causal model's surprise at a text, which shows tokens that do not fit each other."""

    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.nats = cache(self._nats)

    def _nats(self, text: str) -> float:
        ids = self.tokenizer("\n" + text, return_tensors="pt").input_ids
        return float(self.model(ids, labels=ids).loss) * (ids.shape[1] - 1)


def mean_and_error(values: list[float]) -> tuple[float, float]:
    return fmean(values), stdev(values) / len(values) ** 0.5


def difference(scores: Scores, base: Scores, measure: str) -> tuple[float, float]:
    return mean_and_error([a - b for a, b in zip(scores[measure], base[measure], strict=True)])


def report(results: dict[tuple[Any, ...], Scores]) -> None:
    print("| Order | Rule | Passes | Tokens right (%) | Excess nats | Against confidence |")
    print("|---" * 6 + "|")
    for (order, rule, value), scores in results.items():
        cells = ["{:.1f} ± {:.1f}".format(*mean_and_error(scores[x])) for x in ("right", "nats")]
        base = results.get(("confidence", rule, value), scores)
        change = "{:+.1f} ± {:.1f}".format(*difference(scores, base, "nats"))
        cells = [f"{fmean(scores['passes']):.1f}", *cells, "" if base is scores else change]
        print(f"| {order} | `{rule}={value}` | {' | '.join(cells)} |")


def plot(results: dict[tuple[Any, ...], Scores], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    labels = {"right": "Tokens right (%)", "nats": "Excess nats a passage (lower is better)"}
    for axis, (measure, label) in zip(axes, labels.items(), strict=True):
        for order, rule in dict.fromkeys(setting[:2] for setting in results):
            runs = [scores for setting, scores in results.items() if setting[:2] == (order, rule)]
            x, y = ([fmean(scores[name]) for scores in runs] for name in ("passes", measure))
            style = "-" if rule == "tokens_per_pass" else ":"
            axis.plot(x, y, RULES[rule] + style, color=ORDERS[order], label=f"{order}, {rule}")
        axis.set(xlabel="Passes", ylabel=label)
        axis.grid(alpha=0.3)
    axes[1].legend(fontsize=8)
    figure.savefig(path, dpi=90)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--judge", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=32, help="in a passage")
    parser.add_argument("--gaps", type=int, default=3)
    parser.add_argument("--width", type=int, default=4, help="of a gap, in tokens")
    parser.add_argument("--alpha", type=float, default=40.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, help="a JSON file, from which a run resumes")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.passages < 2 or args.gaps < 1 or not 0 < args.width < (args.tokens - 2) // args.gaps:
        parser.error("it takes two passages, with room for the gaps and a token before each")
    torch.manual_seed(args.seed)
    tokenizer, judge = AutoTokenizer.from_pretrained(args.model), Judge(args.judge)
    model = AutoModelForMaskedLM.from_pretrained(args.model)
    denoiser = Denoiser(model, mask_token_id=tokenizer.mask_token_id)
    truth = passages(tokenizer, args.passages, args.tokens, args.seed)
    hidden = gaps_in(truth, args.gaps, args.width)
    ids = truth.masked_fill(hidden, tokenizer.mask_token_id)

    def nats(rows: Tensor) -> Tensor:
        texts = tokenizer.batch_decode(rows, skip_special_tokens=True)
        return torch.tensor([judge.nats(text) for text in texts])

    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    task = [value for name, value in vars(args).items() if name not in ("results", "plot")]
    results = {}
    for order, rule, value in SETTINGS:
        if (key := str([*task, order, rule, value])) not in saved:
            sampler = DiffusionSampler(order=order, alpha=args.alpha, **{rule: value})
            out = sampler.generate(denoiser, ids, suppress_tokens=tokenizer.all_special_ids)
            right = 100 * ((out.sequences == truth) & hidden).sum(1) / hidden.sum(1)
            excess = nats(out.sequences) - nats(truth)
            scores = {"passes": out.passes, "right": right, "nats": excess}
            saved[key] = {name: values.tolist() for name, values in scores.items()}
            if args.results:
                args.results.write_text(json.dumps(saved))
        results[order, rule, value] = saved[key]
    report(results)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
