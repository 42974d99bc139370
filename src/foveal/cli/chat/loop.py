"""Takes messages until the user leaves."""

import sys
from collections.abc import Iterator

from foveal.cli.chat.commands import obey
from foveal.cli.chat.conversation import Conversation
from foveal.cli.chat.messages import grouped, unquoted
from foveal.cli.console import note
from foveal.errors import FovealError


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def converse(conversation: Conversation, remember: bool) -> bool:
    """Whether every message succeeded. `remember` keeps typed messages in a history."""
    succeeded = True
    for message in filter(None, map(unquoted, _messages(conversation, remember))):
        try:
            try:
                obey(conversation, message)
            finally:  # An interrupted answer is a turn too.
                succeeded &= conversation.save_changes()
        except FovealError as error:
            note(f"error: {error}")
            succeeded = False
        except KeyboardInterrupt:
            if not is_interactive():
                raise
            note("Stopped.")
        if conversation.is_over:
            break
    return conversation.save_changes() and succeeded  # Ctrl-C may have stopped the last one.


def _messages(conversation: Conversation, remember: bool) -> Iterator[str]:
    if not is_interactive():
        raw = sys.stdin.buffer if sys.stdin else ()
        return grouped(line.decode("utf-8-sig", "surrogateescape") for line in raw)
    from foveal.cli.chat.completion import ChatCompleter  # A pipe needs no prompt_toolkit.
    from foveal.cli.chat.lines import typed_messages

    return typed_messages(ChatCompleter(conversation), remember)
