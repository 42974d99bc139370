"""The messages that a user types at a terminal, with editing and history."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from foveal.cli.chat.messages import is_unfinished
from foveal.cli.console import note
from foveal.engine.store.folder import Folder


class _PrivateHistory(FileHistory):
    def __init__(self, folder: Folder) -> None:
        folder.create()
        self._path = folder.history
        self._path.touch(0o600)
        self._path.open("a+b").close()
        super().__init__(self._path)

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # A full disk must not cost the question.
            self._path.touch(0o600)
            super().store_string(string)


def typed_messages(completer: Completer, remember: bool) -> Iterator[str]:
    """Yields each message until the user leaves. `remember` keeps them in a file."""
    session: PromptSession[str] = PromptSession(
        "> ",
        history=_history() if remember else InMemoryHistory(),
        completer=completer,
        complete_style=CompleteStyle.READLINE_LIKE,  # A menu would keep rows free below the prompt.
        key_bindings=_keys(),
        output=create_output(sys.stderr),
        tempfile_suffix=".md",
    )
    while True:
        try:
            message = session.prompt()
        except KeyboardInterrupt:  # Drops the line being typed.
            if not session.default_buffer.text:
                note("Ctrl-D or /exit leaves.")
            continue
        except EOFError:
            return
        yield "/exit" if message.strip() in ("exit", "quit") else message


def _keys() -> KeyBindings:
    @Condition
    def spans_lines() -> bool:
        first, *others = get_app().current_buffer.text.split("\n")
        return is_unfinished(first, others[-1] if others else None)

    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    def edit(event: KeyPressEvent) -> None:
        event.current_buffer.open_in_editor()

    keys = KeyBindings()
    keys.add("escape", "enter")(new_line)
    keys.add("enter", filter=spans_lines & ~is_searching)(new_line)
    keys.add("c-g", filter=~is_searching)(edit)
    return keys


def _history() -> History:
    folder = Folder()
    try:
        return _PrivateHistory(folder)
    except OSError as error:
        warnings.warn(f"cannot keep a history in {folder.path}: {error.strerror}", stacklevel=1)
        return InMemoryHistory()
