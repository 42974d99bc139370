"""What `/set` changes and `/show` lists."""

import json
import math
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from foveal.cli import options
from foveal.cli.chat.conversation import Conversation
from foveal.cli.wording import suggestion
from foveal.errors import FovealError
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS, ReadMode, WeightChoice


@dataclass(frozen=True)
class Setting:
    name: str
    summary: str
    owner: Literal["chat", "display", "session", "model"]  # What has an attribute of this name.
    parse: Callable[[str], Any]  # Raises a ValueError that says what it takes.
    default: Any = None
    choices: Sequence[str] = ()

    @property
    def key(self) -> str:
        return self.name.replace("-", "_")

    def value(self, conversation: Conversation) -> str:
        session = conversation.session
        owners = {"session": session.settings, "model": session.model}
        value = getattr(owners.get(self.owner) or getattr(conversation, self.owner), self.key)
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, tuple):
            value = shlex.join(value) or None
        return "default" if value is None else str(value)

    def change(self, conversation: Conversation, text: str) -> None:
        try:
            value = self.default if text == "default" else self.parse(text)
        except FovealError:
            raise
        except ValueError as error:
            raise FovealError(f"{self.name} takes {error}, not {text!r}") from None
        if self.owner == "model":
            conversation.chat.change_model(None, **{self.key: value})
        elif self.owner == "session":
            conversation.session.change(**{self.key: value})
        else:
            setattr(getattr(conversation, self.owner), self.key, value)


def number(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise ValueError("a number from 0 up, such as 0.7")


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and len(text) < 19 and int(text) >= least):
            raise ValueError(f"a whole number from {least} up, or default")
        return int(text)

    return parse


def _choice(name: str, summary: str, owner: Any, choices: Sequence[str], default: Any) -> Setting:
    def parse(text: str) -> bool | str:
        if text not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return {"on": True, "off": False}.get(text, text)

    return Setting(name, f"{summary}: {', '.join(choices)}", owner, parse, default, choices)


def words(text: str) -> tuple[str, ...]:
    """As a shell splits them, but for the backslashes of paths on Windows."""
    try:
        return tuple(shlex.split(text.replace("\\", "\\\\") if os.sep == "\\" else text))
    except ValueError:
        raise ValueError("words whose quotes are closed") from None


def _variables(text: str) -> Any:
    return options.prompting(None, None, text)["template_kwargs"]


_SWITCH = "on", "off"
SETTINGS = (
    Setting("temperature", "0 takes the likeliest token", "chat", number, 0.0),
    Setting("max-new-tokens", "the longest answer", "chat", _count(1)),
    Setting("system", "the system message", "session", str),
    _choice("reasoning", "thinking first", "session", get_args(options.ReasoningChoice), None),
    Setting("reasoning-budget", "the most tokens of thinking", "session", _count(0)),
    _choice("read", "how documents are read", "session", get_args(ReadMode), "auto"),
    Setting("passage-tokens", "how much to read as passages", "session", _count(1)),
    Setting("pages", "only these, such as 1-5 or a.pdf:9", "session", words),
    Setting("exclude", "what to skip in folders, such as *.log", "session", words, ()),
    _choice("weights", "their format", "model", get_args(WeightChoice), DEFAULT_WEIGHTS),
    Setting("threshold", "the least weight attended exactly", "model", number, DEFAULT_THRESHOLD),
    Setting("draft", "auto, none or a smaller model", "session", str, "auto", ["auto", "none"]),
    Setting("template-kwargs", "the chat template's variables, as JSON", "session", _variables),
    _choice("markdown", "draw Markdown", "display", _SWITCH, True),
    _choice("thoughts", "show the reasoning", "display", _SWITCH, True),
    _choice("stats", "show tokens and speeds", "display", _SWITCH, True),
)
# Ollama's words among them, each with the value that it implies.
_OTHER_NAMES = {
    "length": ("max-new-tokens", ""),
    "num-predict": ("max-new-tokens", ""),
    "think": ("reasoning", "on"),
    "nothink": ("reasoning", "off"),
    "verbose": ("stats", "on"),
    "quiet": ("stats", "off"),
    "wordwrap": ("markdown", "on"),
    "nowordwrap": ("markdown", "off"),
    "raw": ("markdown", "off"),
}


def find_setting(word: str) -> tuple[Setting, str]:
    """The setting, and the value that the word implies, if any."""
    name = word.removeprefix("--").replace("_", "-")
    name, implied = _OTHER_NAMES.get(name, (name, ""))
    for setting in SETTINGS:
        if setting.name == name:
            return setting, implied
    hint = suggestion(name, [setting.name for setting in SETTINGS]) or "/set lists them"
    raise FovealError(f"{word} is not a setting; {hint}")
