"""Steers SmolLM2 towards positive reviews, at uncertain tokens, random ones, all or none."""

import argparse
import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import foveal
from foveal.decode import JunctionSteering, RewardModel
from foveal.hf.packed.quantize import quantize_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENINGS = [
    "My honest review of the {}:",
    "I have mixed feelings about the {}, because",
    "I had low expectations of the {}, and",
    "The trouble with the {} is that",
]
SUBJECTS = ["film", "hotel", "novel", "restaurant", "album", "laptop", "play", "museum", "game"]
SUBJECTS += ["concert", "camera", "course"]
CALIBRATION_SUBJECTS = ["series", "cafe", "phone", "opera", "cruise", "podcast"]


class RandomSteering(JunctionSteering):
    share: float
    generator: torch.Generator  # Its own, so that every gate samples tokens with the same noise.

    def is_junction(self, entropy: Tensor) -> Tensor:
        return torch.rand(len(entropy), generator=self.generator) < self.share


@dataclass
class Outcome:
    reward: Tensor  # [prompts]: the probability of being positive.
    fluency: Tensor  # [prompts]: a token's mean log-probability under the unsteered model.
    share: float
    calls: int
    candidates: int
    texts: list[str]


def classifier(name: str, int8: bool) -> RewardModel:
    model = AutoModelForSequenceClassification.from_pretrained(name)
    if int8:  # Twice as fast, and nearly all of the time goes here.
        quantize_model(model, "int8")
    return RewardModel(model, AutoTokenizer.from_pretrained(name), label="POSITIVE")


def prompts_about(subjects: list[str], count: int) -> list[str]:
    return [opening.format(subject) for subject, opening in product(subjects, OPENINGS)][:count]


class Experiment:
    def __init__(self, args: argparse.Namespace) -> None:
        self.model: Any = foveal.load(args.model)
        self.tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
        self.scorer = classifier(args.classifier, int8=True)
        self.grader = classifier(args.classifier, int8=False)
        self.prompts = prompts_about(SUBJECTS, args.prompts)
        self.tokens, self.weight, self.seed = args.tokens, args.weight, args.seed
        others = prompts_about(CALIBRATION_SUBJECTS, args.prompts)
        self.calibration, _ = self.generate(others, "none", 0)

    def generate(self, prompts: list[str], gate: str, share: float) -> tuple[JunctionSteering, Any]:
        inputs = self.tokenizer(prompts, padding=True, return_tensors="pt")
        steering = (RandomSteering if gate == "random" else JunctionSteering)(
            self.scorer,
            self.tokenizer,
            inputs.input_ids,
            threshold=math.inf if gate == "none" else self.calibration.threshold_for(share),
            weight=self.weight,
        )
        if isinstance(steering, RandomSteering):
            steering.share, steering.generator = share, torch.Generator().manual_seed(self.seed + 1)
        torch.manual_seed(self.seed)
        return steering, self.model.generate(
            **inputs,
            logits_processor=[steering],
            do_sample=True,
            min_new_tokens=self.tokens,  # Equal lengths keep fluency and costs comparable.
            max_new_tokens=self.tokens,
            return_dict_in_generate=True,
            output_logits=True,
        )

    def run(self, gate: str, share: float) -> Outcome:
        steering, output = self.generate(self.prompts, gate, share)
        ids = output.sequences[:, -self.tokens :]
        scores = torch.stack(output.logits, 1).log_softmax(-1).gather(-1, ids[..., None])
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        reward, steered = self.grader(self.prompts, texts).exp(), steering.junctions / ids.numel()
        costs = steering.calls, steering.candidates
        return Outcome(reward, scores.mean((1, 2)), steered, *costs, texts)


def with_error(values: Tensor) -> str:
    """Mean ± standard error."""
    return f"{values.mean():.2f} ± {values.std() / len(values) ** 0.5:.2f}"


def report(outcomes: dict[tuple[str, float], Outcome]) -> None:
    print("| Gate | Share asked | Share steered | Reward | Fluency | Calls | Texts a response |")
    for (gate, share), one in outcomes.items():
        quality = f"{with_error(one.reward)} | {with_error(one.fluency)}"
        cost = f"{one.calls} | {one.candidates / len(one.texts):.0f}"
        print(f"| {gate} | {share:.0%} | {one.share:.0%} | {quality} | {cost} |")
    print("\nEntropy less random, prompt by prompt\n| Share asked | Reward | Fluency |")
    for share in (share for gate, share in outcomes if gate == "entropy"):
        ours, other = outcomes["entropy", share], outcomes["random", share]
        reward, fluency = ours.reward - other.reward, ours.fluency - other.fluency
        print(f"| {share:.0%} | {with_error(reward)} | {with_error(fluency)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--classifier", default=CLASSIFIER, help="with a label named POSITIVE")
    parser.add_argument("--prompts", type=int, default=48, help="from 2 to 48")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.2, 0.5, 0.8])
    parser.add_argument("--weight", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    experiment = Experiment(args)
    sparse = [(gate, share) for share in args.shares for gate in ("entropy", "random")]
    outcomes = {key: experiment.run(*key) for key in [("none", 0.0), *sparse, ("dense", 1.0)]}
    report(outcomes)
    print(f"\n{experiment.prompts[0]}")
    for (gate, share), outcome in outcomes.items():
        print(f"  {gate} {share:.0%}: {outcome.texts[0]!r}")


if __name__ == "__main__":
    main()
