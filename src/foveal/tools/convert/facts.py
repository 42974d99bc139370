"""Texts with many planted facts. The ranking, the count and the report each have their own."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foveal.documents.document import Document
from foveal.loading.opened import OpenedModel
from foveal.progress import Step
from foveal.tools.check.needles import Fact, Needle, fitted, is_found, plant
from foveal.tools.harness import Harness

CONTEXTS = 4
_MAX_FACTS = 16  # In one context.
_TOKENS_PER_FACT = 128


def _number(dice: random.Random) -> str:
    return str(dice.randrange(1000, 10000))


def _name(dice: random.Random) -> str:
    """An invented one, which no model can guess."""
    return "".join(dice.choice("bdklmnrstvz") + dice.choice("aeiou") for _ in range(3)).title()


class Kind(NamedTuple):
    statement: str
    question: str
    subjects: str
    answer: Callable[[random.Random], str]


RANKING = (
    Kind(
        "The serial number of the {} is {}.",
        "What is the serial number of the {}?",
        "pump crane tractor boiler printer telescope engine camera",
        _number,
    ),
    Kind(
        "The old {} is named {}.",
        "What is the name of the old {}?",
        "horse parrot donkey tortoise goat camel rabbit owl",
        _name,
    ),
    Kind(
        "A ticket to {} costs {} crowns.",
        "How much does a ticket to {} cost?",
        "Oslo Lima Cairo Dublin Madrid Tokyo Vienna Sydney",
        _number,
    ),
    Kind(
        "The {} was born in the village of {}.",
        "In which village was the {} born?",
        "baker tailor judge pilot nurse farmer painter sailor",
        _name,
    ),
)
COUNTING = (
    Kind(
        "The {} weighs {} grams.",
        "How much does the {} weigh?",
        "melon hammer kettle statue parcel helmet anchor violin",
        _number,
    ),
    Kind(
        "The capital of the {} island is {}.",
        "What is the capital of the {} island?",
        "northern southern eastern western rocky sandy smallest largest",
        _name,
    ),
    Kind(
        "The {} train leaves from platform {}.",
        "From which platform does the {} train leave?",
        "Monday Tuesday Wednesday Thursday Friday Saturday Sunday night",
        _number,
    ),
    Kind(
        "{} works for a company called {}.",
        "Which company does {} work for?",
        "Peter James David Martin Oliver Henry Thomas Victor",
        _name,
    ),
)
REPORT = (
    Kind(
        "The secret code of the {} is {}.",
        "What is the secret code of the {}?",
        "harbour library orchard tower bakery museum bridge castle",
        _number,
    ),
    Kind(
        "The {} ship is called {}.",
        "What is the {} ship called?",
        "red green blue yellow black white purple orange",
        _name,
    ),
    Kind(
        "{} keeps her coat in locker {}.",
        "In which locker does {} keep her coat?",
        "Alice Maria Helen Sophie Laura Emma Julia Nora",
        _number,
    ),
    Kind(
        "The password for the {} room is {}.",
        "What is the password for the {} room?",
        "music dining reading laundry waiting control guest storage",
        _name,
    ),
)


@dataclass(frozen=True)
class Trial:
    context: list[int]  # What all its needles' prompts begin with.
    facts: list[Fact]
    needles: list[Needle]


def make_trials(
    opened: OpenedModel,
    ids: Sequence[int],
    tokens: int,
    kinds: Sequence[Kind],
    contexts: int | None = None,
) -> list[Trial]:
    """Plants facts in successive pieces of a text, which repeat if it is short."""
    tokenizer, trials = opened.tokenizer, []
    tokens = min(tokens, len(ids), opened.context_length or tokens)
    for number in range(contexts or CONTEXTS):
        start = number % (len(ids) // tokens) * tokens
        text = Document("text", tokenizer.decode(list(ids[start : start + tokens])))
        count = min(max(tokens // _TOKENS_PER_FACT, 1), _MAX_FACTS)
        facts = _invent(kinds, count, random.Random(f"{kinds[0].statement} {number}"))
        text = fitted(text, tokenizer, opened.context_length, facts=facts)[0]
        context, needles = plant(tokenizer, text, facts)
        trials.append(Trial(context, facts, needles))
    return trials


def _invent(kinds: Sequence[Kind], count: int, dice: random.Random) -> list[Fact]:
    """Evenly spaced, in a random order, and about equally many of each kind."""
    shuffled = [dice.sample(names := kind.subjects.split(), len(names)) for kind in kinds]
    topics = [pair for row in zip(*shuffled, strict=True) for pair in zip(kinds, row, strict=True)]
    facts = []
    for place, (kind, subject) in enumerate(dice.sample(topics[:count], count)):
        answer, question = kind.answer(dice), kind.question.format(subject)
        statement = kind.statement.format(subject, answer)
        facts.append(Fact((place + 0.5) / count, statement, question, answer))
    return facts


def recall(harness: Harness, trials: Sequence[Trial]) -> list[bool]:
    """For each fact, whether the model's greedy answer holds it."""
    found = []
    with Step("Asking for the planted facts", sum(len(x.needles) for x in trials), "facts") as step:
        for trial in trials:
            harness.prefill(trial.context)
            for needle in trial.needles:
                found.append(is_found(harness, needle))
                step.advance()
    return found
