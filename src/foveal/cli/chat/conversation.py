"""The chat under way: it answers, and keeps its file up to date."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from foveal.cli.answers import Display
from foveal.cli.chat.folder import name_of
from foveal.cli.chat.opening import OpenChat, open_saved
from foveal.cli.chat.saver import Saver
from foveal.cli.console import aside, note
from foveal.cli.streaming import show_turns
from foveal.errors import FovealError
from foveal.session.answer import Answer
from foveal.session.session import Session
from foveal.settings import counted

Saving = Literal["always", "once named", "on request"]


class Conversation:
    def __init__(self, chat: OpenChat, display: Display, saving: Saving) -> None:
        self.chat, self.display, self.saving = chat, display, saving
        self.is_over = False
        self._saved_state = self._state()

    @property
    def session(self) -> Session:
        return self.chat.session

    def answer(self, turn: Callable[..., Answer], **keywords: Any) -> None:
        """Shows the answer of `Session.ask` or `retry`."""
        before, limit = self.session.turns[-1:], self.chat.max_new_tokens
        keywords = {"max_new_tokens": limit, "temperature": self.chat.temperature} | keywords
        try:
            with self.display.streaming() as listeners:
                turn(**keywords, **listeners)
        finally:
            for last in self.session.turns[-1:]:
                if not before or last is not before[0]:  # An interrupted answer counts too.
                    self.display.report(last, self.session, limit)

    def start_over(self) -> None:
        """The saved conversation stays as it is, and the next gets a file of its own."""
        self.session.reset()
        self.chat.saver, self.chat.is_kept = Saver(), True

    def load(self, path: Path) -> None:
        model, draft = self.session.model, self.session.settings.draft
        local: dict[str, Any] = {"cache": model.cache, "memory": model.memory, "draft": draft}
        self.chat = open_saved(path, before=self.chat, **local)
        self._saved_state = self._state()

    def recap(self) -> None:
        turns = self.session.turns
        note(f"Resumed {self.name}: {counted(len(turns), 'turn')} with {self.chat.model}.")
        if not self.display.as_json:
            show_turns([(turn.question, turn.text) for turn in turns[-1:]], self.display.markdown)

    @property
    def name(self) -> str | None:
        return None if (path := self.chat.saver.path) is None else name_of(path)

    def saving_line(self) -> str:
        if not self._saves:
            return "Nothing is saved until you /save."
        return f"This chat is saved{f' as {self.name}' if self.name else ''} after each turn."

    @property
    def is_saved(self) -> bool:
        """Whether its file holds all of it."""
        return self.name is not None and self._state() == self._saved_state

    def save(self, path: Path | None = None) -> Path:
        """By default to its own file. Returns the one that was written."""
        state, saver = self._state(), self.chat.saver
        if path is None:
            path = saver.update(self.chat.to_saved())
        else:
            saver.save_as(path, self.chat.to_saved())
        if path == saver.path:
            self._saved_state = state
        return path

    def save_changes(self) -> bool:
        """False if that failed. The next call tries again."""
        if not self._saves or self.is_saved or not (self.name or self.session.turns):
            return True
        is_new = self.name is None
        try:
            self.save()
        except FovealError as error:
            note(f"warning: the chat is not saved: {error}")
            return False
        if is_new:
            aside(f"Saved as {self.name}. `foveal chat -c` resumes it.")
        return True

    @property
    def _saves(self) -> bool:
        if self.name is not None:
            return self.saving != "on request"
        return self.saving == "always" and self.chat.is_kept

    def _state(self) -> tuple[object, ...]:
        """Whatever a saved chat holds. Looking at one, or listing help, must not rewrite it."""
        chat, session = self.chat, self.session
        own = chat.temperature, chat.max_new_tokens, tuple(chat.missing)
        loading = chat.model, chat.weights, session.model.threshold
        return session.turns, session.documents, session.settings, loading, own
