"""Best-of-n: writes several answers to one prompt, and chooses among them."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from foveal.decode.arrays import Floats, one_each
from foveal.decode.games import equilibrium, judged
from foveal.decode.options import BestOf
from foveal.engine.request import Request
from foveal.engine.sampling import GREEDY_BELOW
from foveal.progress import Step
from foveal.session.answer import Answer, Prompt, Sample, Transcript
from foveal.session.judge import OwnJudge
from foveal.session.prompter import Prompter

_TEMPERATURE = 0.7  # For the further samples of a question that asks for none.


def best_answer(
    best_of: BestOf,
    prompter: Prompter,
    prompt: Prompt,
    request: Request,
    on_progress: Callable[[int, int], None],
) -> Answer:
    """`request` is the prompt's for a single answer, which becomes the first sample."""
    is_greedy = prompt.question.temperature <= GREEDY_BELOW
    temperature = _TEMPERATURE if is_greedy else prompt.question.temperature
    random = np.random.default_rng(0 if is_greedy else request.sampling.seed)  # So that 0 repeats.
    requests = [request]
    for seed in random.integers(2**63, size=best_of.samples - 1).tolist():
        question = replace(prompt.question, temperature=temperature, seed=seed)
        requests.append(prompter.request(replace(prompt, question=question)))
    transcripts = _write(prompter, prompt, requests, on_progress)
    first = transcripts[0].answer()  # It has read the prompt for all, and no judge has run yet.

    # A cut answer may be invalid under a schema. Copies change no equilibrium, and cost judgements.
    whole = [x for x in transcripts if x.finish_reason == "stop"]
    rivals: dict[str, Transcript] = {}
    for transcript in whole or transcripts:
        rivals.setdefault(transcript.text, transcript)
    chances = _chances(best_of, OwnJudge(prompter, prompt, request), prompt, list(rivals))
    chance_of = dict(zip(rivals.values(), chances.tolist(), strict=True))
    chosen = list(chance_of)[random.choice(len(chances), p=chances)]
    return replace(
        chosen.answer(),
        cached_tokens=first.cached_tokens,
        prefill_seconds=first.prefill_seconds,
        exact_fraction=first.exact_fraction,
        samples=tuple(Sample(x.text, chance_of.get(x, 0.0)) for x in transcripts),
    )


def _write(
    prompter: Prompter,
    prompt: Prompt,
    requests: Sequence[Request],
    on_progress: Callable[[int, int], None],
) -> list[Transcript]:
    engine = prompter.model.engine
    transcripts = [Transcript(prompt, engine.model.stats) for _ in requests]
    # A memory budget is for one cache, and transformers' models neither lend nor share a pass.
    is_batched = prompter.model.memory is None and engine.model.traits.is_chunk_invariant
    size = len(requests) if is_batched else 1
    with Step("Writing", unit="answers") as step:
        for at in range(0, len(requests), size):
            # Each batch goes on with the conversation's cache, from which its others borrow.
            first, *others = requests[at : at + size]
            batch = [replace(first, holder=requests[0].holder), *others]
            usages = [transcript.usage for transcript in transcripts[at : at + size]]
            told = (lambda done, total: None) if at else on_progress
            with closing(engine.stream_together(batch, usages, told)) as deltas:
                for delta in deltas:
                    transcripts[at + delta.choice].add(delta)
                    if step.total is None:  # Any earlier, it would hide the prompt's bar.
                        step.update(0, len(requests))
                    if delta.finish_reason:
                        step.advance()
    return transcripts


def _chances(best_of: BestOf, own_judge: OwnJudge, prompt: Prompt, texts: list[str]) -> Floats:
    question = prompt.question.text
    if best_of.reward is None:
        judge = own_judge if best_of.judge is None else best_of.judge
        return equilibrium(judged(judge, question, texts))
    rewards = one_each("reward", best_of.reward([question] * len(texts), texts), len(texts))
    chances = np.zeros(len(texts))
    chances[rewards.argmax()] = 1
    return chances
