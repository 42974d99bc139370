"""The model that has answered, as the judge of its own answers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from foveal.decode.verdicts import comparison, spellings, warn_if_evasive
from foveal.engine.request import Request
from foveal.engine.sampling import SamplingParams
from foveal.engine.tokens import common_prefix
from foveal.loading.limits import TooLongError
from foveal.models.base import Floats
from foveal.progress import Step
from foveal.session.answer import Prompt
from foveal.session.prompter import Prompter
from foveal.text.messages import Chat, Message

_QUESTION = "Which of these responses to the question is more correct and helpful?"
# Begun for the model, so that a letter comes next. Turning its reasoning off instead would change
# the start of some prompts, and the documents would be read again.
_VERDICT = "The better one is Response"
_SPARE_TOKENS = 16  # Another pair, or the other order, may tokenise a little longer.


@dataclass(frozen=True)
class OwnJudge:
    """Puts each pair after the prompt that it answers, so that only the pair has to be read."""

    prompter: Prompter
    prompt: Prompt
    request: Request  # That of the prompt.

    def __call__(self, question: str, firsts: list[str], seconds: list[str]) -> list[float]:
        tokenizer = self.prompter.model.opened.tokenizer
        letters = [spellings(tokenizer, letter) for letter in "AB"]
        longest = sorted(dict.fromkeys(firsts), key=self.prompter.count)[-2:]
        chat, verdicts = self._context(question, *longest), []
        with Step("Judging", len(firsts), "pairs") as step:
            for pair in zip(firsts, seconds, strict=True):
                logits = self._next_logits(self._encode(chat, *pair)).astype(np.float64)
                logits -= logits.max()
                scores = logits - np.log(np.exp(logits).sum())
                verdicts.append([np.logaddexp.reduce(scores[tokens]) for tokens in letters])
                step.advance()
        either = np.logaddexp.reduce(verdicts, axis=1)
        warn_if_evasive(float(np.exp(either).mean()))
        return list(np.exp(np.array(verdicts)[:, 0] - either))

    def _context(self, question: str, first: str, second: str) -> Chat:
        """The whole prompt if these answers fit after it, and otherwise only the question."""
        chat = self.prompt.chat
        if self._fits(chat, first, second):
            return chat
        chat = replace(chat, messages=[chat.messages[0], Message("user", question)])
        if not self._fits(chat, first, second):
            raise TooLongError(
                "the model has no room to compare two of its answers; limit their length"
            )
        warnings.warn(
            "two answers do not fit after the prompt, so the model compares them without the "
            "documents and earlier turns",
            stacklevel=1,
        )
        return chat

    def _fits(self, chat: Chat, first: str, second: str) -> bool:
        try:
            tokens = len(self._encode(chat, first, second))
        except TooLongError:
            return False
        return tokens + _SPARE_TOKENS <= self.prompter.model.engine.capacity

    def _encode(self, chat: Chat, first: str, second: str) -> list[int]:
        *earlier, last = chat.messages
        pair = comparison({"Response A": first, "Response B": second}, _QUESTION)
        asked, begun = replace(last, text=f"{last.text}\n\n{pair}"), Message("assistant", _VERDICT)
        chat = replace(chat, messages=[*earlier, asked, begun], schema=None, ending="open")
        return self.prompter.model.opened.encode_chat(chat)

    def _next_logits(self, ids: list[int]) -> Floats:
        rows = []

        def keep(logits: Floats, _: Sequence[int]) -> Floats:
            rows.append(logits)
            return logits

        # A cache that forgets needs a snapshot here, or each pair may read the passages again.
        shared = common_prefix(self.request.prompts[0], ids)
        request = Request(
            [ids],
            SamplingParams(0, adjust=keep),
            max_new_tokens=1,
            branch_point=self.request.branch_point,
            boundaries=[*self.request.boundaries, shared],
            holder=self.request.holder,
            is_stored=False,
        )
        list(self.prompter.model.engine.stream(request))
        return rows[0]
