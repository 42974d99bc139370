"""Decides how much of the documents a question gets. Sessions and batches both ask it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

from foveal.documents import excerpt
from foveal.documents.document import Document, section
from foveal.documents.excerpt import Excerpt
from foveal.engine.request import Request
from foveal.loading.limits import TooLongError
from foveal.session.corpus import Corpus
from foveal.session.counting import estimate_tokens
from foveal.session.coverage import Coverage
from foveal.session.history import History, in_view, passages_of
from foveal.session.model import SharedModel
from foveal.session.order import arranged
from foveal.session.parts import Part, split
from foveal.session.passages import unseen
from foveal.session.prompt import PASSAGES_LEAD, with_sections
from foveal.session.prompter import Plan, Prompter
from foveal.session.question import Question
from foveal.session.settings import MIN_PASSAGE_TOKENS, Settings
from foveal.session.survey import TAKE_NOTES, Survey

# Also the size of a part. Reading is still near its full speed at this depth, and the longest note
# takes about as long as its part.
PASSAGE_TOKENS = 4000
# Outside these shares of the window, an estimate of the documents' tokens spares counting them.
_SURELY_FITS, _SURELY_TOO_LONG = 0.5, 1.25
_FIRST_TURN_TOKENS = 256


class Reader:
    """One model on one set of documents.

    order: the documents' names, as `any_order` has arranged them earlier in the conversation
    """

    def __init__(
        self, model: SharedModel, corpus: Corpus, settings: Settings, order: Sequence[str] = ()
    ) -> None:
        self.model, self.corpus, self.settings = model, corpus, settings
        self.order = tuple(order) if settings.any_order else ()
        self.prompter = Prompter(model, settings, bool(corpus.documents))
        self._parts: dict[int, list[Part]] = {}  # By their size.
        if settings.read == "whole":
            model.opened.check_size([document.text for document in corpus.documents])

    def plan(self, question: Question, history: History = ()) -> Plan | Survey:
        """Checks a turn and makes its prompt, unless that needs the model's notes first."""
        mode = self.mode(question)
        if mode == "parts":
            size = self.budget(question, TAKE_NOTES)
            if size not in self._parts:
                self._parts = {size: split(self.corpus.documents, self.prompter.count, size)}
            if len(self._parts[size]) > 1:
                return Survey(self.prompter, question, history, self._parts[size], size)
        if mode != "passages":
            try:
                return self._whole(question, history)
            except TooLongError:  # An estimate may have said that they fit.
                if (question.read or self.settings.read) != "auto" or not self.corpus.documents:
                    raise
        return self._passages(question, history)

    def mode(self, question: Question) -> Literal["whole", "passages", "parts"]:
        read = (question.read or self.settings.read) if self.corpus.documents else "whole"
        return read if read != "auto" else "whole" if self._fits(question) else "passages"

    @cached_property
    def estimated_tokens(self) -> int:
        return estimate_tokens(self.model.opened.tokenizer, self._sections(self.corpus.documents))

    def prepare(self, max_new_tokens: int | None) -> Request | None:
        """Does what needs no question. Returns a request for what is read whole, if anything is."""
        question = Question("?", max_new_tokens=max_new_tokens)
        if (mode := self.mode(question)) != "whole":
            if mode == "passages":
                self.corpus.library.prepare()
            self.model.load()
            return None
        request = self.prompter.opening_request(self._sections(self._in_order(question)))
        engine, tokens = self.model.engine, len(request.prompts[0])
        if max_new_tokens is not None:
            tokens = min(tokens + _FIRST_TURN_TOKENS, self.model.context_length or 1 << 31)
        engine.answer_limit(tokens, max_new_tokens)
        return request

    def budget(self, question: Question, request: str = "{question}") -> int:
        """The tokens of the passages, or of a part, that go with a question within a request."""
        prompter, wanted = self.prompter, self.settings.passage_tokens
        asked = prompter.length(replace(question, text=request.format(question=question.text)))
        if (room := prompter.room()) is None:
            return wanted or PASSAGE_TOKENS
        # Sections that were counted apart gain a few tokens when they are joined.
        free = (room - asked - prompter.answer_room(question, room)) * 19 // 20
        if free < MIN_PASSAGE_TOKENS:
            limit = "window is" if room == self.model.context_length else "memory budget holds"
            raise TooLongError(
                f"the prompt has {asked} tokens without the documents, and the model's {limit} "
                f"{room}, which leaves no room for a passage and an answer"
            )
        return min(wanted or min(PASSAGE_TOKENS, room // 2), free)

    def _fits(self, question: Question) -> bool:
        """Whether the window holds all documents, and leaves room for this question's answer."""
        if (window := self.model.context_length) is None:
            return True
        if self.estimated_tokens > _SURELY_TOO_LONG * window:
            return False
        free = window - self.prompter.length(question) - self.prompter.answer_room(question, window)
        return self.estimated_tokens < _SURELY_FITS * free or self._tokens <= free

    def _whole(self, question: Question, history: History) -> Plan:
        documents = self._in_order(question)
        plan = self.prompter.opened_by(self._sections(documents), question, history)
        if not documents:
            return plan
        rest = self.prompter.length(question, in_view(history, plan.view))
        tokens, files = len(plan.prompt.encoded.ids) - rest, len(documents)
        excerpts = tuple(Excerpt(document, 0, len(document.text)) for document in documents)
        read = Coverage("whole", tokens, tokens, files, files)
        return replace(plan, prompt=replace(plan.prompt, excerpts=excerpts, read=read))

    def _passages(self, question: Question, history: History) -> Plan:
        documents, count = self.corpus.documents, self.prompter.count
        budget = self.budget(question, with_sections([PASSAGES_LEAD], "{question}"))
        earlier = [turn.answer.question for turn in history]
        chosen = self.corpus.library.choose(question.text, count, budget, earlier)

        def layout(turns: History) -> list[list[str]]:
            groups = [*(x.passages for x in turns), unseen(chosen, passages_of(turns), documents)]
            sections = [[excerpt.section(passage) for passage in group] for group in groups]
            # Even with no passage at all, the model must be told that it does not see everything.
            is_told = [*map(bool, groups[:-1]), bool(groups[-1]) or not any(groups)]
            return [[PASSAGES_LEAD, *x] if y else x for x, y in zip(sections, is_told, strict=True)]

        plan = self.prompter.fit(question, history, layout, has_passages=True)
        seen = passages_of(in_view(history, plan.view))
        shown = (*seen, *(new := unseen(chosen, seen, documents)))
        tokens, files = sum(count(x.text) for x in shown), len({x.document for x in shown})
        total = max(int(float(f"{self.estimated_tokens:.2g}")), tokens)  # So as not to look exact.
        read = Coverage("passages", tokens, total, files, len(documents), len(shown))
        return Plan(replace(plan.prompt, excerpts=shown, read=read), plan.view, new)

    def _in_order(self, question: Question) -> list[Document]:
        """Once they are arranged they stay so, or each turn would be read again."""
        documents = self.corpus.documents
        if self.settings.any_order and not self.order and len(documents) > 1:
            self.prompter.opened_by(self._sections(documents), question)  # Before the weights load.
            cached = map(self.model.opened.tokenizer.decode, self.model.engine.pool.cached_texts())
            self.order = tuple(x.name for x in arranged(documents, self.prompter.lead(), cached))
        places = {name: at for at, name in enumerate(self.order)}
        return sorted(documents, key=lambda document: places.get(document.name, len(places)))

    @cached_property
    def _tokens(self) -> int:
        return self.prompter.count(with_sections(self._sections(self.corpus.documents), ""))

    @staticmethod
    def _sections(documents: Sequence[Document]) -> list[str]:
        return [section(document) for document in documents]
