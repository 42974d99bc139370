"""Opens a chat, new or saved, and describes an open one for saving."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from foveal.cli.chat.saved import SavedChat, SavedSettings
from foveal.cli.chat.saver import Saver
from foveal.cli.console import note
from foveal.cli.wording import listed
from foveal.documents.document import Document
from foveal.documents.exclusion import Exclusion
from foveal.documents.page_ranges import PageRanges
from foveal.documents.sources import read_documents
from foveal.errors import FovealError
from foveal.host.digest import digest
from foveal.loading.names import full_name
from foveal.session.model import SharedModel
from foveal.session.session import Session


@dataclass
class OpenChat:
    session: Session
    model: str  # As given, but for a short name.
    weights: str  # As asked for: a GGUF keeps its own types.
    temperature: float
    max_new_tokens: int | None
    saver: Saver = field(default_factory=Saver)
    missing: list[str] = field(default_factory=list)  # Sources that a later resume tries again.
    resumed: SavedChat | None = None  # It tells what became of those.
    is_kept: bool = True  # False once the user has deleted its file.
    _digests: tuple[Sequence[Document], dict[str, str]] = ((), {})

    def change_model(self, name: str | None, **loading: Any) -> None:
        name = name and full_name(name)
        # Loaded first, since only that shows whether its weights are whole.
        self.session.change(self.session.model.changed(name, **loading).load())
        self.model, self.weights = name or self.model, loading.get("weights", self.weights)

    def paths(self) -> list[str]:
        """Of the sources. From another folder, a pattern might not leave out a named file again."""
        exclusion = Exclusion(self.session.settings.exclude, self._given())
        return [str(x.absolute()) for x in self._given() if x.is_dir() or not exclusion.has_file(x)]

    def _given(self) -> list[Path]:
        """Text that came through a pipe has no path."""
        return [Path(x) for x in self.session.sources if isinstance(x, str)]

    def to_saved(self) -> SavedChat:
        session = self.session
        values: dict[str, Any] = {**vars(session.settings), "weights": self.weights}
        values["threshold"] = session.model.threshold
        values["embedder"] = values["embedder"] and _from_anywhere(values["embedder"])
        folders = [path for path in self._given() if path.is_dir()]
        values["exclude"] = Exclusion(values["exclude"], self._given()).from_anywhere(folders)
        sources, state = self.paths(), session.state()
        if self.missing and self.resumed:  # They keep their places, and what was dropped of them.
            for source in self.missing:
                sources.insert(self.resumed.sources.index(source), source)
            dropped = self.resumed.conversation.get("dropped_documents", ())
            unread = {*dropped} - self.digests().keys()
            state["dropped_documents"] = sorted({*state["dropped_documents"], *unread})
        return SavedChat(
            _from_anywhere(self.model),
            SavedSettings(**{each.name: values[each.name] for each in fields(SavedSettings)}),
            self.temperature,
            self.max_new_tokens,
            tuple(dict.fromkeys(sources)),
            self.digests(),
            state,
        )

    def digests(self) -> dict[str, str]:
        """Of each document's text. A library is too long to digest at every turn."""
        documents = self.session.documents
        if documents is not self._digests[0]:
            self._digests = documents, {x.name: digest(x.text) for x in documents}
        return self._digests[1]


def open_new(
    files: Sequence[str],
    model: str,
    temperature: float,
    max_new_tokens: int | None,
    **keywords: Any,
) -> OpenChat:
    session = Session(model, files, **keywords)
    session.read(max_new_tokens=max_new_tokens)
    return OpenChat(session, model, keywords["weights"], temperature, max_new_tokens)


def open_saved(
    path: Path, files: Sequence[str] = (), before: OpenChat | None = None, **changes: Any
) -> OpenChat:
    """`changes` replace saved choices. The model of `before` is used again if it is the same."""
    saver = Saver()
    saved = saver.open(path)
    Exclusion(saved.settings.exclude).never_warn()  # They were checked when they were typed.
    pages = changes.pop("pages", None)  # They may be those of `files`, so they come after them.
    keywords = asdict(saved.settings) | changes
    name, weights = keywords.pop("model", saved.model), keywords["weights"]
    temperature = keywords.pop("temperature", saved.temperature)
    max_new_tokens = keywords.pop("max_new_tokens", saved.max_new_tokens)
    loading = {key: keywords.pop(key) for key in ("weights", "threshold", "cache", "memory")}
    try:
        model = _same_model(before, name, loading) or SharedModel(name, **loading)
    except FovealError as error:
        hint = "" if "model" in changes else " (--model with --resume names another)"
        raise FovealError(f"{error}{hint}") from None
    session, missing = _with_readable(model, saved.sources, keywords)
    try:
        session.restore(saved.conversation)
    except FovealError as error:
        raise FovealError(f"{path} is damaged: {error}") from None
    chat = OpenChat(session, name, weights, temperature, max_new_tokens, saver, missing, saved)
    _name_differences(saved.documents, chat.digests())
    if files:
        session.add(*files)
    if pages:
        session.change(pages=pages)
    session.read(max_new_tokens=max_new_tokens)
    return chat


def _from_anywhere(model: str) -> str:
    return str(Path(model).absolute()) if os.path.lexists(model) else model


def _same_model(chat: OpenChat | None, name: str, loading: dict[str, Any]) -> SharedModel | None:
    if chat is None:
        return None
    model = chat.session.model
    own = _from_anywhere(chat.model), chat.weights, model.threshold
    return model if own == (name, loading["weights"], loading["threshold"]) else None


def _with_readable(
    model: SharedModel, sources: Sequence[str], keywords: dict[str, Any]
) -> tuple[Session, list[str]]:
    """A session on the sources that can still be read, and the others."""
    try:
        return Session(model, sources, **keywords), []
    except FovealError:
        pass  # Any other cause is raised again below.
    missing, documents, pages = [], [], []
    for source in sources:
        try:
            with warnings.catch_warnings(action="ignore"):  # The session gives them again.
                documents += read_documents(
                    [source], keywords["encoding"], exclude=keywords["exclude"]
                )
        except FovealError as error:
            note(f"warning: going on without a document: {error}")
            missing.append(source)
    for wanted in keywords["pages"] or ():
        try:
            PageRanges(wanted).apply(documents)
            pages.append(wanted)
        except FovealError as error:
            note(f"warning: going on without the pages {wanted}: {error}")
    readable = [source for source in sources if source not in missing]
    keywords = {**keywords, "pages": tuple(pages) or None}
    return Session(model, readable, **keywords), missing


def _name_differences(then: dict[str, str], now: dict[str, str]) -> None:
    differences = {
        "changed": [name for name in now if then.get(name, now[name]) != now[name]],
        "gone": [name for name in then if name not in now],
        "new": [name for name in now if name not in then],
    }
    for kind, names in differences.items():
        if names:
            note(f"warning: {kind} since the chat was saved: {listed(names)}")
