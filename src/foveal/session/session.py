"""A conversation about documents, in which nothing is read twice."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from foveal.documents.document import Document
from foveal.documents.page_ranges import ranges_for
from foveal.documents.sources import Source
from foveal.engine.request import Holder, Request
from foveal.errors import FovealError
from foveal.session.answer import Answer, Prompt, Transcript
from foveal.session.corpus import AnySource, Corpus
from foveal.session.history import History, Turn, View, keeping_to
from foveal.session.model import DEFAULTS, AnyModel, CacheChoice, SharedModel, shared
from foveal.session.prompter import Plan
from foveal.session.question import AnyBestOf, AnySteering, Question
from foveal.session.reader import Reader
from foveal.session.schema import Schema
from foveal.session.settings import Settings
from foveal.session.survey import Survey
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS, ReadMode, WeightChoice
from foveal.text.messages import Effort

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from foveal.decode.options import BestOf
    from foveal.session.drafts import DraftChoice

Stream = Generator[str, None, None]
Listener = Callable[[str], None]
Progress = Callable[[int, int], None]


class Session:
    """A conversation with a model about `documents`: files, folders or `Document`s.

    The model is a name or folder, whose weights load at the first question, or a `SharedModel` or
    transformers model that other sessions may use too. Documents that exceed its window are read
    as `read` says, by default in the passages that bear on each question. docs/sessions.md has
    every argument. Use each session from one thread at a time.
    """

    def __init__(
        self,
        name_or_folder: AnyModel,
        documents: AnySource | Iterable[AnySource] = (),
        *,
        system: str | None = None,
        weights: WeightChoice = DEFAULT_WEIGHTS,
        threshold: float = DEFAULT_THRESHOLD,
        cache: CacheChoice = True,
        on_progress: Progress | None = None,
        memory: int | str | None = None,
        draft: "DraftChoice" = "auto",
        reasoning: bool | Effort | None = None,
        reasoning_budget: int | None = None,
        template_kwargs: dict[str, Any] | None = None,
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        read: ReadMode = "auto",
        passage_tokens: int | None = None,
        any_order: bool = False,
        exclude: str | Sequence[str] = (),
        pages: str | Sequence[str] | None = None,
        encoding: str | None = None,
        embedder: str | None = None,
    ) -> None:
        given = locals()
        settings = Settings(**{each.name: given[each.name] for each in fields(Settings)})
        sources = (
            [documents] if isinstance(documents, str | os.PathLike | Document | int) else documents
        )
        store = name_or_folder.cache if isinstance(name_or_folder, SharedModel) else cache
        corpus = Corpus(sources, settings, store)  # A mistake here need not wait for the model.
        model = shared(name_or_folder, **{name: given[name] for name in DEFAULTS})
        self._reader, self._holder = Reader(model, corpus, settings), Holder()
        self._on_progress = on_progress or (lambda done, total: None)
        self._history: History = ()
        self._answers: tuple[Answer, ...] = ()
        # Weak, so that a stream which its reader drops ends at once.
        self._running: Callable[[], Stream | None] = lambda: None

    @property
    def model(self) -> SharedModel:
        """Give it to other sessions, to share its weights and caches."""
        return self._reader.model

    @property
    def settings(self) -> Settings:
        return self._reader.settings

    @property
    def sources(self) -> tuple[Source, ...]:
        """The files, folders and `Document`s, as they were given."""
        return self._reader.corpus.sources

    @property
    def documents(self) -> tuple[Document, ...]:
        return self._reader.corpus.documents

    @property
    def turns(self) -> tuple[Answer, ...]:
        """The answers so far, each with its question, even if the model no longer sees them."""
        return self._answers

    def ask(
        self,
        question: str,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        on_text: Listener | None = None,
        schema: "Schema | None" = None,
        on_reasoning: Listener | None = None,
        read: ReadMode | None = None,
        best_of: AnyBestOf = None,
        steer: AnySteering = None,
    ) -> Answer:
        """Adds a turn. If it is interrupted, the answer so far stays in `turns`.

        Without `max_new_tokens`, the answer goes on until the model ends it, falls into a loop or
        has no more room. Its `finish_reason` tells which. Under `schema`, a JSON schema or a
        pydantic model, a whole answer is valid JSON, and its `parsed` is the value.

        `best_of` writes so many answers together and lets the model choose, and `steer` is a reward
        that guides the tokens. `BestOf` and `Steering`, in `foveal.decode`, hold their options.
        """
        self._stop()
        asked = Question(question, schema, max_new_tokens, temperature, read).guided(best_of, steer)
        return self._finish(self._start(self._history, asked, on_reasoning), on_text)

    def stream(
        self,
        question: str,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        schema: "Schema | None" = None,
        on_reasoning: Listener | None = None,
        read: ReadMode | None = None,
        best_of: AnyBestOf = None,
        steer: AnySteering = None,
    ) -> Stream:
        """`ask`, yielding the text as it is written. The answer is then the last of `turns`."""
        self._stop()
        asked = Question(question, schema, max_new_tokens, temperature, read).guided(best_of, steer)
        return self._start(self._history, asked, on_reasoning)

    def retry(
        self,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.7,
        on_text: Listener | None = None,
        on_reasoning: Listener | None = None,
        read: ReadMode | None = None,
        best_of: AnyBestOf = None,
        steer: AnySteering = None,
    ) -> Answer:
        """Replaces the last answer with a new one, under the same schema."""
        last = self._last("retry")
        question, schema = last.answer.question, last.answer.schema
        asked = Question(question, schema, max_new_tokens, temperature, read or last.read)
        asked = asked.guided(best_of, steer)
        return self._finish(self._start(self._history[:-1], asked, on_reasoning), on_text)

    def undo(self) -> Answer:
        """Takes back the last turn, and returns it."""
        last = self._last("undo")
        self._set_history(self._history[:-1])
        return last.answer

    def reset(self) -> None:
        """Takes back every turn. The documents stay read."""
        self._stop()
        self._set_history(())

    def read(self, *, max_new_tokens: int | None = None) -> None:
        """Loads the model and reads or indexes the documents now, not at the first question.

        With `max_new_tokens`, it first refuses a memory budget that cannot hold such a turn.
        """
        self._stop()
        request = self._reader.prepare(max_new_tokens)
        if request is not None and not self._history:
            list(
                self.model.engine.stream(
                    replace(request, holder=self._holder), None, self._on_progress
                )
            )

    def add(self, *sources: AnySource) -> tuple[Document, ...]:
        """Puts documents after the others, and returns them. The turns stay."""
        before = set(self.documents)
        self._turn_to(corpus=self._reader.corpus.plus(sources, self.settings, self.model.cache))
        return tuple(document for document in self.documents if document not in before)

    def drop(self, *names: AnySource) -> tuple[Document, ...]:
        """Takes out documents, by their source or their name, and returns them. The turns stay."""
        before, settings, corpus = self.documents, self.settings, self._reader.corpus.minus(names)
        if settings.pages:  # One without a file would be refused when the rest are read again.
            ranges = ranges_for(settings.pages, corpus.with_dropped(()).documents)
            settings = replace(settings, pages=ranges or None)
        self._turn_to(corpus=corpus, settings=settings)
        after = set(self.documents)
        return tuple(document for document in before if document not in after)

    def change(self, model: "AnyModel | None" = None, **arguments: Any) -> None:
        """Replaces the model, or any keyword argument of `Session`. The turns stay."""
        on_progress = arguments.pop("on_progress", self._on_progress)
        of_model = {name: arguments.pop(name) for name in DEFAULTS if name in arguments}
        if unknown := arguments.keys() - {each.name for each in fields(Settings)}:
            raise FovealError(f"a session has no setting named {min(unknown)}")
        settings, corpus = replace(self.settings, **arguments), self._reader.corpus
        other = self.model.changed(model, **of_model)
        if settings.of_files != self.settings.of_files or other.cache != self.model.cache:
            corpus = Corpus(corpus.sources, settings, other.cache, corpus.dropped_names())
        self._turn_to(other, corpus, settings)
        self._on_progress = on_progress or (lambda done, total: None)

    def state(self) -> dict[str, Any]:
        """As JSON, all that shapes the next prompt besides the model, sources and settings."""
        from foveal.session.state import State, to_data  # pydantic is slow to import.

        self._stop()
        reader = self._reader
        return to_data(State(self._history, reader.corpus.dropped_names(), reader.order))

    def restore(self, state: dict[str, Any]) -> None:
        """Replaces the turns with those of `state`. Each needs only its "question" and "text"."""
        from foveal.session.state import from_data

        self._stop()
        saved = from_data(state, self._reader.corpus.with_dropped(()).documents)
        corpus = self._reader.corpus.with_dropped(saved.dropped_documents)
        self._reader = Reader(self.model, corpus, self.settings, saved.order)
        self._set_history(keeping_to(saved.history, corpus.documents))

    def _turn_to(
        self,
        model: SharedModel | None = None,
        corpus: Corpus | None = None,
        settings: Settings | None = None,
    ) -> None:
        old = self._reader
        new = Reader(model or old.model, corpus or old.corpus, settings or old.settings, old.order)
        self._stop()
        history = keeping_to(self._history, new.corpus.documents)
        if new.model is not old.model:  # It reads all anyway, and may have room for more turns.
            history = tuple(replace(x, view=View(0, x.view.passages_from)) for x in history)
        self._reader, self._history = new, history

    def _set_history(self, history: History) -> None:
        self._history, self._answers = history, tuple(turn.answer for turn in history)

    def _last(self, action: str) -> Turn:
        self._stop()
        if not self._history:
            raise FovealError(f"there is no turn to {action}")
        return self._history[-1]

    def _stop(self) -> None:
        """Ends a stream that was left unfinished."""
        if (stream := self._running()) is not None:
            stream.close()

    def _finish(self, stream: Stream, on_text: Listener | None) -> Answer:
        with closing(stream):
            for text in stream:
                if on_text is not None:
                    on_text(text)
        return self._answers[-1]

    def _start(self, history: History, asked: Question, on_reasoning: Listener | None) -> Stream:
        """Checks a turn and loads the model at once. The answer begins when the stream is read."""
        plan = self._reader.plan(asked, history)
        if isinstance(plan, Survey):
            self.model.load()
            stream = self._survey(history, plan, on_reasoning)
        else:
            stream = self._answer(history, plan, self._request(plan.prompt), on_reasoning)
        self._running = weakref.ref(stream)
        return stream

    def _request(self, prompt: Prompt) -> Request:
        return replace(self._reader.prompter.request(prompt), holder=self._holder)

    def _survey(self, history: History, survey: Survey, on_reasoning: Listener | None) -> Stream:
        def take_note(prompt: Prompt, on_progress: Progress) -> Answer:
            def tell_both(done: int, total: int) -> None:
                on_progress(done, total)
                self._on_progress(done, total)

            engine, request = self.model.engine, self._request(prompt)
            transcript = Transcript(prompt, engine.model.stats)
            with closing(engine.stream(request, transcript.usage, tell_both)) as deltas:
                for delta in deltas:
                    transcript.add(delta)
            return transcript.answer()

        plan = survey.carry_out(take_note)
        yield from self._answer(history, plan, self._request(plan.prompt), on_reasoning)

    def _answer(
        self, history: History, plan: Plan, request: Request, on_reasoning: Listener | None
    ) -> Stream:
        """Yields the answer's text, and then adds it to the turns, even if it was cut off."""
        if (best_of := plan.prompt.question.best_of) is not None:
            yield from self._choose(history, plan, request, best_of, on_reasoning)
            return
        engine = self.model.engine
        transcript = Transcript(plan.prompt, engine.model.stats)
        try:
            with closing(engine.stream(request, transcript.usage, self._on_progress)) as deltas:
                for delta in deltas:
                    transcript.add(delta)
                    if delta.reasoning and on_reasoning is not None:
                        on_reasoning(delta.reasoning)
                    if delta.text:
                        yield delta.text
        finally:
            if transcript.usage.completion_tokens:
                read = plan.prompt.question.read
                turn = Turn(transcript.answer(), read, plan.passages, plan.view)
                self._set_history((*history, turn))

    def _choose(
        self,
        history: History,
        plan: Plan,
        request: Request,
        best_of: "BestOf",
        on_reasoning: Listener | None,
    ) -> Stream:
        """Until a sample is chosen there is no answer, so an interruption adds no turn."""
        from foveal.session.selection import best_answer

        prompter, read = self._reader.prompter, plan.prompt.question.read
        answer = best_answer(best_of, prompter, plan.prompt, request, self._on_progress)
        self._set_history((*history, Turn(answer, read, plan.passages, plan.view)))
        if answer.reasoning and on_reasoning is not None:
            on_reasoning(answer.reasoning)
        if answer.text:
            yield answer.text
