"""What Tab completes: commands, their words, and paths."""

import re
import shlex
from collections.abc import Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from foveal.cli.chat.commands import BY_NAME, COMMANDS
from foveal.cli.chat.conversation import Conversation
from foveal.cli.console import printable
from foveal.errors import FovealError

_WORD = re.compile(r"""'[^']*'?\S*|"[^"]*"?\S*|\S+|$""")


class ChatCompleter(Completer):
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        name, has_argument, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not has_argument:
            offered = (command for command in COMMANDS if command.name.startswith(name))
            return [Completion(c.name, -len(name), display_meta=c.summary) for c in offered]
        if (command := BY_NAME.get(name)) is None:
            return []
        if command.takes_paths:
            return _paths(argument, event)
        try:
            choices = command.choices(self._conversation)
        except FovealError:
            return []
        return [
            Completion(x, -len(argument), printable(x)) for x in choices if x.startswith(argument)
        ]


def _paths(argument: str, event: CompleteEvent) -> Iterator[Completion]:
    typed = next(word[0] for word in _WORD.finditer(argument) if word.end() == len(argument))
    start = re.sub("['\"]", "", typed) if typed.startswith(("'", '"')) else typed
    for found in PathCompleter(expanduser=True).get_completions(Document(start), event):
        path = start + found.text + ("/" if found.display_text.endswith("/") else "")
        text = shlex.quote(path) if " " in path else path
        yield Completion(text, -len(typed), printable(found.display_text))
