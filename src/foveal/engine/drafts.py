"""Speculative decoding (Leviathan et al., 2023): the model checks several drafted tokens in a pass.

Drafts are deterministic here. The rejection rule then comes to this: choose each token as usual,
and go on while it is the drafted one. So the distribution stays, and a seed gives the same text.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from foveal.engine.draft_cost import DraftCost
from foveal.models.base import Floats

MAX_DRAFT_TOKENS = 15


class Effort(NamedTuple):
    """Announces a guess that takes work, which is then done only if it is likely to pay."""

    seconds: float
    odds: float  # Those that such a guess usually has.


Guess = tuple[int, float]  # A token, and its chance if those before it are right.


class Proposer(Protocol):
    """Follows one answer, and guesses how it goes on."""

    layers: Sequence[int]  # Those of the model whose inputs it reads.
    lead: int  # For how many of the prompt's tokens before the last it wants those inputs.

    def add(self, token: int, state: Floats | None) -> None:
        """`state` is [len(layers), hidden_size], at the position before `token`."""

    def guesses(self) -> Iterator[Guess | Effort]: ...


ProposerFactory = Callable[[Sequence[int]], Proposer]  # From a prompt.


def choose_draft(
    guesses: Iterable[Guess | Effort], cost: float, max_tokens: int, step_seconds: float = np.inf
) -> list[int]:
    """As many of the guesses as give the most expected tokens for the pass's time.

    cost: a drafted token's share of a plain step, which takes `step_seconds`
    """
    draft: list[int] = []
    chance = expected = steps = 1.0
    remaining = iter(guesses)
    while len(draft) < min(max_tokens, MAX_DRAFT_TOKENS) and (guess := next(remaining, None)):
        work = guess.seconds / step_seconds if isinstance(guess, Effort) else 0
        if chance * guess[1] * steps <= (cost + work) * expected:
            break
        if isinstance(guess, Effort):
            steps += work
        else:
            draft.append(guess[0])
            chance *= guess[1]
            expected, steps = expected + chance, steps + cost
    return draft


class Speculation:
    """One answer's passes: `propose` gives the tokens of each, and `verify` takes its logits.

    It is also the `Observer` that collects the hidden states for the proposer.
    """

    def __init__(self, proposer: Proposer, cost: DraftCost) -> None:
        self._proposer, self._cost = proposer, cost
        self.layers = sorted(set(proposer.layers))
        self.draft: Sequence[int] = ()
        self.lead = proposer.lead  # The tokens before the last that the next pass must have.
        self._is_behind = False
        self._inputs: dict[int, Floats] = {}
        self._known: Sequence[int] = ()
        self._proposed_at = 0.0

    def propose(
        self,
        ids: Sequence[int],
        max_draft_tokens: int,
        answers: int = 1,
        count_allowed: Callable[[list[int]], int] = len,
    ) -> tuple[int, list[int]]:
        """The next pass after the text `ids`: the position of its first token, and its tokens.

        Its logits are needed for the last `len(draft) + 1` tokens.

        answers: how many share the pass
        count_allowed: how many of a draft's first tokens a grammar would let through
        """
        start = max(len(ids) - 1 - self.lead, 0)
        self._known = ids[start:]
        guesses = () if self._is_behind else self._proposer.guesses()
        cost = self._cost
        draft = choose_draft(guesses, cost.share(answers), max_draft_tokens, cost.step_seconds)
        self.draft = draft and draft[: count_allowed(draft)]
        self._proposed_at = time.perf_counter()
        return start, [*self._known, *self.draft]

    def clock(self) -> None:
        """Call it at the end of a pass that this answer had to itself."""
        if len(self._known) == 1:
            self._cost.record(len(self.draft), time.perf_counter() - self._proposed_at)

    def skip(self, tokens: Sequence[int]) -> None:
        """For tokens that were added without a pass. Their states come with the next."""
        self.lead, self._is_behind = len(tokens), bool(tokens and self.layers)
        for token in () if self.layers else tokens:
            self._proposer.add(token, None)

    def on_layer_input(self, layer: int, hidden: Floats) -> None:
        self._inputs[layer] = hidden[-len(self._known) - len(self.draft) :].copy()

    def verify(self, logits: Floats, choose: Callable[[Floats], int]) -> Iterator[int]:
        """Yields the pass's new tokens: the drafted ones that were right, and one more."""
        self.lead, last = 0, len(self._known) - 1
        for position, token in enumerate(self._known[1:] if self.layers else ()):
            self._tell(token, position)
        for i, row in enumerate(logits):
            token = choose(row)
            self._tell(token, last + i)
            yield token
            if i == len(self.draft) or token != self.draft[i]:
                return

    def _tell(self, token: int, position: int) -> None:
        states = [self._inputs[layer][position] for layer in self._proposer.layers]
        self._proposer.add(token, np.stack(states) if states else None)
