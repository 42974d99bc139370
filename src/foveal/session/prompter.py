"""Makes a conversation into a prompt that fits the window, and a prompt into a request."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from foveal.documents.excerpt import Excerpt
from foveal.engine.request import Request
from foveal.engine.sampling import SamplingParams
from foveal.loading.limits import TooLongError
from foveal.loading.opened import ChatPrompt
from foveal.session.answer import Prompt
from foveal.session.branches import branch_points, opening_tokens
from foveal.session.counting import count_tokens
from foveal.session.drafts import Drafts
from foveal.session.history import History, View, dropped_between, in_view, last_view
from foveal.session.model import SharedModel
from foveal.session.prompt import chat_of, default_system, with_schema, with_sections
from foveal.session.question import Question
from foveal.session.schema import json_schema_of
from foveal.session.settings import Settings
from foveal.text.checks import check_template_kwargs
from foveal.text.messages import Chat, Reasoning

# Given the turns in view, the sections that come before each one's question and before the new one.
Layout = Callable[[History], Sequence[Sequence[str]]]

_ANSWER_TOKENS = 1024
_TURN_TOKENS = 16  # About what a template puts around a question and its answer.
_MARK = "7071067811"  # Digits, which no template's filter changes.


@dataclass(frozen=True)
class Plan:
    """A prompt, and what the history keeps of it."""

    prompt: Prompt
    view: View
    passages: tuple[Excerpt, ...] = ()  # Those that come with its own question.


class Prompter:
    def __init__(self, model: SharedModel, settings: Settings, has_documents: bool) -> None:
        self.model, self.settings, self._opened = model, settings, model.opened
        self._variables = {} if settings.template_kwargs is None else settings.template_kwargs
        check_template_kwargs(self._variables, self._opened.tokenizer.chat_template)
        self._drafts = Drafts(settings.draft, self._opened)
        self._system = default_system(has_documents) if settings.system is None else settings.system
        self._has_documents = has_documents
        self._branches: dict[tuple[str, ...], list[int]] = {}  # Of the last opening.

    def count(self, text: str) -> int:
        return count_tokens(self._opened.tokenizer, text)

    def length(self, question: Question, turns: History = ()) -> int:
        """The tokens of a prompt without any of the documents."""
        chat = self._chat(question, turns, [()] * (len(turns) + 1))
        return len(self._opened.chat_prompt(chat).ids)

    def room(self) -> int | None:
        """The most tokens in a conversation. Under a memory budget, this loads the weights."""
        has_budget = self.model.memory is not None
        return self.model.engine.capacity if has_budget else self.model.context_length

    def answer_room(self, question: Question, room: int) -> int:
        """What a prompt should leave free. An answer may still use all that is."""
        if question.max_new_tokens is None:
            return min(_ANSWER_TOKENS, room // 8)
        return min(question.max_new_tokens, room // 4)

    def opened_by(self, sections: Sequence[str], question: Question, history: History = ()) -> Plan:
        """A prompt whose first message begins with these sections, as later ones are likely to."""
        plan = self.fit(question, history, lambda turns: [sections, *[()] * len(turns)])
        return replace(plan, prompt=replace(plan.prompt, opening=tuple(sections)))

    def fit(
        self, question: Question, history: History, layout: Layout, has_passages: bool = False
    ) -> Plan:
        """Drops what it must of the history. Raises `TooLongError` if all of it is not enough."""

        @cache
        def encode(view: View) -> tuple[Chat, ChatPrompt]:
            turns = in_view(history, view)
            chat = self._chat(question, turns, layout(turns))
            return chat, self._opened.chat_prompt(chat, locate=self._has_documents)

        def length(view: View) -> float:
            try:
                return len(encode(view)[1].ids)
            except TooLongError:
                return math.inf

        view = before = last_view(history)
        room = self.room() if history else None
        if room is not None and length(view) + self.answer_room(question, room) > room:
            bare = replace(before, turns_from=len(history))
            free = room - len(encode(bare)[1].ids)
            spare = min(self.answer_room(question, room), free // 2)
            views = self._smaller_views(history, free - spare, has_passages)
            view = next((x for x in views if length(x) + spare <= room), bare)
        dropped = dropped_between(history, before, view)
        return Plan(Prompt(question, *encode(view), dropped=dropped), view)

    def request(self, prompt: Prompt) -> Request:
        """Loads the weights. Refuses a prompt or a limit that the memory budget cannot hold."""
        engine, question, ids = self.model.engine, prompt.question, prompt.encoded.ids
        limit = engine.answer_limit(len(ids), question.max_new_tokens)
        temperature, seed = float(question.temperature), question.sampling_seed()
        points = self._branch_points(prompt.opening)
        return Request(
            [ids],
            self._steered(engine.settings.sampling(ids, limit, temperature, seed), prompt),
            question.max_new_tokens,
            branch_point=points[-1] if points else None,
            boundaries=points[:-1],
            proposer=self._drafts.proposers(engine.model),
            reply_format=prompt.encoded.reply_format,
            watched=prompt.placement.keys if prompt.placement else None,
        )

    def opening_request(self, sections: Sequence[str]) -> Request:
        """Reads all that comes before the first question, and answers nothing."""
        ids = opening_tokens(self._opened, self._opening(sections))
        points = self._branch_points(tuple(sections))
        return Request(
            [ids],
            max_new_tokens=0,
            branch_point=points[-1] if points else None,
            boundaries=points[:-1],
            proposer=self._drafts.proposers(self.model.engine.model),
        )

    def lead(self) -> str:
        """The text of a prompt's tokens before its first section."""
        ids = self._opened.encode_chat(self._opening([_MARK]))
        return self._opened.tokenizer.decode(ids).rpartition(_MARK)[0]

    def _steered(self, sampling: SamplingParams, prompt: Prompt) -> SamplingParams:
        question, encoded, own = prompt.question, prompt.encoded, sampling.adjust
        if question.steer is None:
            return sampling
        from foveal.decode.junctions import Junctions

        tokenizer, stops = self._opened.tokenizer, self.model.engine.settings.stop_tokens
        steer = Junctions(
            question.steer, question.text, len(encoded.ids), tokenizer, stops, encoded.reply_format
        )
        if own is None:
            return replace(sampling, adjust=steer)
        # The checkpoint's rules go first, or they could forbid every token that steering keeps.
        return replace(sampling, adjust=lambda logits, ids: steer(own(logits, ids), ids))

    def _smaller_views(self, history: History, free: int, has_passages: bool) -> Iterator[View]:
        """Whatever follows a dropped text is read again. So old passages all go at once, and then
        turns until the rest fill half of the `free` tokens, which lasts for many turns to come."""
        yield (view := last_view(history))
        if has_passages:
            yield (view := replace(view, passages_from=len(history)))
        first, tokens = len(history), 0
        while first > view.turns_from:
            answer = history[first - 1].answer
            tokens += self.count(answer.question) + self.count(answer.text) + _TURN_TOKENS
            if 2 * tokens > free:
                break
            first -= 1
        yield replace(view, turns_from=first if first < len(history) else first - 1)

    def _branch_points(self, sections: tuple[str, ...]) -> list[int]:
        """Finding them tokenises the documents again, and only a cache that forgets needs them."""
        if not self.model.engine.model.traits.forgets:
            return []
        if sections not in self._branches:
            points = branch_points(self._opened, self._opening(sections), sections)
            self._branches = {sections: points}
        return self._branches[sections]

    def _opening(self, sections: Sequence[str]) -> Chat:
        return self._with_settings(chat_of(self._system, [with_sections(sections, "")]))

    def _chat(self, question: Question, turns: History, sections: Sequence[Sequence[str]]) -> Chat:
        schema, answers = json_schema_of(question.schema), [turn.answer for turn in turns]
        texts = []
        for answer, own in zip(answers, sections, strict=False):
            asked = with_schema(answer.question, json_schema_of(answer.schema))
            texts += [with_sections(own, asked), answer.text]
        texts.append(with_sections(sections[-1], with_schema(question.text, schema)))
        chat = replace(self._with_settings(chat_of(self._system, texts)), schema=schema)
        return chat if question.may_reason else replace(chat, reasoning=Reasoning(False))

    def _with_settings(self, chat: Chat) -> Chat:
        variables = {**chat.template_kwargs, **self._variables}
        return replace(chat, reasoning=self.settings.thinking, template_kwargs=variables)
