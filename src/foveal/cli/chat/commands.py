"""The commands of a chat. Help, completion and suggestions all come from their one table."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from foveal.cli.chat import folder
from foveal.cli.chat.conversation import Conversation
from foveal.cli.chat.listing import listing
from foveal.cli.chat.saver import Saver
from foveal.cli.chat.settings import SETTINGS, find_setting, number, words
from foveal.cli.console import note, notes
from foveal.cli.streaming import show_turns
from foveal.cli.wording import aligned, listed, shortened, suggestion
from foveal.errors import FovealError
from foveal.settings import counted

_RETRY_TEMPERATURE = 0.7  # At 0, a retry would say the same again.
_VALUE_CHARACTERS = 20
_KEYS = (
    ("Ctrl-C", "stop the answer"),
    ("Tab", "complete a command, a name or a path"),
    ('Alt-Enter, """', "write several lines"),
    ("Ctrl-G", "write in your editor"),
    ("Up, Ctrl-R", "recall an earlier line"),
    ("//TEXT", "ask /TEXT"),
)


@dataclass(frozen=True)
class Command:
    usage: str  # Its name, then its argument, in brackets if it may be left out.
    summary: str
    run: Callable[[Conversation, str], None]
    aliases: tuple[str, ...] = ()
    choices: Callable[[Conversation], Iterable[str]] = lambda conversation: ()

    @property
    def name(self) -> str:
        return self.usage.split()[0]

    @property
    def takes_paths(self) -> bool:
        return "PATH" in self.usage


def obey(conversation: Conversation, message: str) -> None:
    """Runs a command, or else asks the message."""
    name, argument = _first_word(message)
    if not re.fullmatch(r"/[a-z]+|/\?", name):  # A path is no command.
        question = message[1:] if message.startswith("//") else message
        conversation.answer(partial(conversation.session.ask, question))
        return
    if (command := BY_NAME.get(name)) is None:
        hint = suggestion(name, BY_NAME) or "/help lists them"
        raise FovealError(f"{name} is not a command; {hint}")
    wanted = command.usage.partition(" ")[2]
    if bool(argument) != bool(wanted) and not wanted.startswith("["):
        raise FovealError(f"{name} takes {wanted or 'nothing after it'}")
    command.run(conversation, argument)


def _undo(conversation: Conversation, _: str) -> None:
    note(f"Took back: {conversation.session.undo().question}")


def _retry(conversation: Conversation, text: str) -> None:
    try:
        temperature = number(text) if text else conversation.chat.temperature or _RETRY_TEMPERATURE
    except ValueError:
        raise FovealError(f"/retry takes a temperature, such as 0.7, not {text!r}") from None
    conversation.answer(conversation.session.retry, temperature=temperature)


def _parts(conversation: Conversation, question: str) -> None:
    session = conversation.session
    if not session.documents:
        raise FovealError("there are no documents to read; /add adds some")
    conversation.answer(partial(session.ask, question) if question else session.retry, read="parts")


def _clear(conversation: Conversation, _: str) -> None:
    name = conversation.name if conversation.is_saved else None
    conversation.start_over()
    note("Started over." + (f" The earlier chat stays saved as {name}." if name else ""))


def _history(conversation: Conversation, _: str) -> None:
    if conversation.display.as_json:
        raise FovealError("/history would not be JSON; `foveal chats show` prints a saved chat")
    turns = [(turn.question, turn.text) for turn in conversation.session.turns]
    show_turns(turns, conversation.display.markdown)


def _add(conversation: Conversation, text: str) -> None:
    added = conversation.session.add(*(path for word in _paths(text) for path in _matches(word)))
    chat = conversation.chat
    paths = set(chat.paths())
    chat.missing = [source for source in chat.missing if source not in paths]
    note(f"Added {listed([x.name for x in added])}." if added else "There is nothing new in that.")


def _drop(conversation: Conversation, text: str) -> None:
    session, missing = conversation.session, conversation.chat.missing
    known = {*_document_names(conversation)}
    names = [text] if text in known else _paths(text)
    present = [name for name in names if name not in missing]
    dropped = [document.name for document in session.drop(*present)] if present else []
    conversation.chat.missing = [source for source in missing if source not in names]
    note(f"Dropped {listed(dropped + [name for name in names if name in missing])}.")


def _documents(conversation: Conversation, _: str) -> None:
    rows = [
        (x.name, counted(len(x.text), "character"), counted(len(x.pages), "page") * bool(x.pages))
        for x in conversation.session.documents
    ]
    rows += [(source, "cannot be read", "") for source in conversation.chat.missing]
    notes(aligned(rows) or ["There are no documents; /add adds some."])


def _set(conversation: Conversation, text: str) -> None:
    word, value = _first_word(text)
    if word == "parameter":  # As Ollama has it.
        word, value = _first_word(value)
    if not word:
        rows = [
            (s.name, shortened(s.value(conversation), _VALUE_CHARACTERS), s.summary)
            for s in SETTINGS
        ]
        notes([*aligned(rows), "/set NAME VALUE changes one, and /set NAME default undoes that."])
    elif word == "model":
        _model(conversation, value)
    else:
        setting, implied = find_setting(word)
        if implied == "off" and value:  # Or `/set quiet on` would do the opposite.
            raise FovealError(f"/set {word} takes nothing after it; /set {setting.name} does")
        if value or implied:
            setting.change(conversation, value or implied)
        notes(f"{setting.name}: {setting.value(conversation)}".split("\n"))


def _show(conversation: Conversation, word: str) -> None:
    if word not in ("", "info"):
        _set(conversation, "" if word == "parameters" else find_setting(word)[0].name)
        return
    session, model = conversation.session, conversation.session.model
    window = f", with a window of {model.context_length:,} tokens" if model.context_length else ""
    turns = str(len(session.turns))
    if session.turns and (last := session.turns[-1]).prompt_tokens:
        turns += f", with {last.prompt_tokens + last.new_tokens:,} tokens in view"
    rows = [
        ("model", f"{model.name} ({model.weights}){window}"),
        ("documents", listed([document.name for document in session.documents]) or "none"),
        ("turns", turns),
        *((s.name, shortened(s.value(conversation), 3 * _VALUE_CHARACTERS)) for s in SETTINGS),
    ]
    notes([*aligned([row for row in rows if row[1] != "default"]), conversation.saving_line()])


def _model(conversation: Conversation, name: str) -> None:
    if name:
        conversation.chat.change_model(_expanded(name))
    note(f"model: {conversation.session.model.name}")


def _save(conversation: Conversation, name: str) -> None:
    if not (name or conversation.name or conversation.session.turns):
        raise FovealError("there is no turn to name the chat after; give /save a name")
    path = conversation.save(folder.path_of(name) if name else None)
    note(f"Saved as {folder.name_of(path)}.")


def _load(conversation: Conversation, name: str) -> None:
    try:
        path = folder.find(name)
    except FovealError as error:  # In Ollama, it changes the model too.
        raise FovealError(f"{error} (/model changes the model)") from None
    conversation.load(path)
    conversation.recap()


def _delete(conversation: Conversation, name: str) -> None:
    folder.delete(path := folder.find(name))
    note(f"Deleted {folder.name_of(path)}.")
    if path == conversation.chat.saver.path:  # Or the next turn would bring it back.
        conversation.chat.saver, conversation.chat.is_kept = Saver(), False
        note(conversation.saving_line())


def _help(conversation: Conversation, word: str) -> None:
    if word.lstrip("/") in ("set", "show"):
        _set(conversation, "")
        return
    asked = BY_NAME.get(f"/{word.lstrip('/')}")
    rows = [
        (c.usage, c.summary + (f" (or {', '.join(c.aliases)})" if c.aliases else ""))
        for c in ([asked] if asked else COMMANDS)
    ]
    notes(aligned(rows if asked else [*rows, *_KEYS]))


def _exit(conversation: Conversation, _: str) -> None:
    conversation.is_over = True


def _first_word(text: str) -> tuple[str, str]:
    word, rest, *_ = *text.split(maxsplit=1), "", ""
    return word, rest


def _expanded(path: str) -> str:
    return os.path.expanduser(path)  # noqa: PTH111 (never raises)


def _paths(text: str) -> list[str]:
    """Words as a shell splits them. One path that exists needs no quotes."""
    if "\0" in text:
        raise FovealError(f"{text!r} is not a path")
    if os.path.lexists(_expanded(text)):
        return [_expanded(text)]
    try:
        return [_expanded(word) for word in words(text)]
    except ValueError:
        raise FovealError(f"cannot tell the paths in {text}: no closing quotation") from None


def _matches(word: str) -> list[str]:
    """No shell has expanded a pattern such as *.pdf."""
    return [word] if os.path.lexists(word) else sorted(glob.glob(word)) or [word]  # noqa: PTH207


def _document_names(conversation: Conversation) -> list[str]:
    return [*(x.name for x in conversation.session.documents), *conversation.chat.missing]


def _setting_words(_: Conversation) -> list[str]:
    return [f"{s.name} {choice}".strip() for s in SETTINGS for choice in s.choices or [""]]


def _chat_names(_: Conversation) -> list[str]:
    return [folder.name_of(path) for path in folder.saved_paths()]


COMMANDS = (
    Command("/undo", "take back the last question and its answer", _undo),
    Command("/retry [T]", "answer it again, at temperature T", _retry),
    Command("/parts [QUESTION]", "ask this, or the last question, over every part", _parts),
    Command("/clear", "start a new chat on the same documents", _clear, ("/reset", "/new")),
    Command("/history", "show the conversation", _history),
    Command("/add PATH...", "add documents or folders", _add),
    Command("/drop NAME...", "drop documents or folders", _drop, choices=_document_names),
    Command("/docs", "list the documents", _documents, ("/documents", "/files")),
    Command("/set [NAME [VALUE]]", "list the settings, or change one", _set, (), _setting_words),
    Command("/system [TEXT]", "change the system message", lambda c, x: _set(c, f"system {x}")),
    Command("/model [NAME]", "change the model, and keep the conversation", _model),
    Command("/show [NAME]", "show the model, documents and settings", _show, ("/status",)),
    Command("/save [NAME]", "save under this name, or copy to a path", _save),
    Command("/load NAME", "resume a saved chat", _load, ("/resume",), _chat_names),
    Command("/chats", "list the saved chats", lambda c, _: notes(listing()), ("/list",)),
    Command("/delete NAME", "delete a saved chat", _delete, (), _chat_names),
    Command("/help [COMMAND]", "list the commands", _help, ("/?",)),
    Command("/exit", "leave, as Ctrl-D does", _exit, ("/bye", "/quit")),
)
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}
