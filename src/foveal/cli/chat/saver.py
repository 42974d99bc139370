"""Saves one conversation, and never over anything else."""

import os
import re
from itertools import count
from pathlib import Path

from foveal.cli.chat import folder
from foveal.cli.chat.saved import SavedChat, decode, encode
from foveal.cli.console import note
from foveal.errors import FovealError
from foveal.tools.output import replacing

_NAME_WORDS, _NAME_CHARACTERS = 5, 40


class Saver:
    """A file is replaced only while it still holds what this conversation last read or wrote."""

    def __init__(self) -> None:
        self.path: Path | None = None  # Where the conversation goes on.
        self._known: dict[Path, bytes] = {}
        self._is_named_by_user = True

    def open(self, path: Path) -> SavedChat:
        content = folder.content_of(path)
        chat = decode(path, content)
        self.path, self._known[path] = path, content
        return chat

    def update(self, chat: SavedChat) -> Path:
        """Saves to `path`, and returns it. A new chat is named after its first question."""
        path = self.path or folder.path_of(_name_after(chat.turns[0][0]))
        with folder.locked(path):
            if self.path is None:
                path, self._is_named_by_user = _unused(path), False
            elif not self._may_write(path):
                path = _unused(self.path)
                note(
                    f"warning: {folder.name_of(self.path)} was changed elsewhere, "
                    f"so this chat goes on as {folder.name_of(path)}"
                )
            self._write(path, encode(chat))
        self.path = path
        return path

    def save_as(self, path: Path, chat: SavedChat) -> None:
        """The chat goes on under a new name. A file outside the folder is only a copy."""
        before = self.path
        with folder.locked(path):
            if not self._may_write(path):
                folder.load(path)  # Its error says if that is no chat at all.
                raise FovealError(
                    f"{folder.name_of(path)} holds another conversation; "
                    "choose another name, or /delete it first"
                )
            self._write(path, encode(chat))
            if path.parent != folder.chats_folder():
                return
            was_named, self.path, self._is_named_by_user = self._is_named_by_user, path, True
            if before not in (None, path) and not was_named and self._may_write(before):
                with folder.explained("delete", before):
                    before.unlink(missing_ok=True)

    def _may_write(self, path: Path) -> bool:
        if not os.path.lexists(path):
            return True
        return path in self._known and folder.content_of(path) == self._known[path]

    def _write(self, path: Path, content: bytes) -> None:
        with folder.explained("write", path), replacing(Path(os.path.realpath(path))) as draft:
            draft.touch(0o600)
            draft.write_bytes(content)
        self._known[path] = content


def _name_after(question: str) -> str:
    words = re.findall(r"\w+", re.sub("['\u2019]", "", question.lower()))
    return "-".join(words[:_NAME_WORDS])[:_NAME_CHARACTERS] or "chat"


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem[:55]}-{number}") for number in count(2))
    return next(p for p in numbered if not os.path.lexists(p)) if os.path.lexists(path) else path
