"""`foveal chat`"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from foveal.cli import options
from foveal.cli.answers import Setup
from foveal.cli.console import note
from foveal.errors import FovealError
from foveal.settings import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from foveal.session.answer import Answer
    from foveal.session.session import Session

_RETRY_TEMPERATURE = 0.7  # At 0, a retry would say the same again.
_HELP = (
    "/undo       take back the last question and its answer",
    "/retry [T]  answer it again, at temperature T",
    "/reset      start over, with the documents still read",
    "/exit       leave, as Ctrl-D does",
    "Ctrl-C stops an answer. Alt-Enter starts a new line, and // a question that begins with /.",
)


def chat(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE...]", help="Documents or folders.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = 0.0,
    system: options.System = None,
    reasoning: options.Reasoning = None,
    reasoning_budget: options.ReasoningBudget = None,
    template_kwargs: options.TemplateKwargs = None,
    encoding: options.Encoding = None,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    draft: options.Draft = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Talk with a model, about documents if you give any."""
    from foveal.cli.lines import is_interactive, read_lines

    if "-" in (files or ()):
        raise FovealError("chat reads its questions from standard input; give documents as files")
    setup = Setup(model, weights, threshold, threads, as_json, memory, draft, max_new_tokens)
    prompting = options.prompting(reasoning, reasoning_budget, template_kwargs)
    session = setup.open(files or (), encoding, system, not no_cache, prompting)
    session.read(max_new_tokens=max_new_tokens)
    conversation, failed = _Conversation(session, setup, temperature), False
    if is_interactive():
        note("Ask away. /help lists the commands.")
    for line in read_lines(remember=not no_cache):
        if line in ("/exit", "/quit"):
            break
        try:
            conversation.take(line)
        except FovealError as error:
            note(f"error: {error}")
            failed = True
        except KeyboardInterrupt:
            if not is_interactive():
                raise
            note("Stopped.")
    if failed and not is_interactive():
        raise typer.Exit(1)


@dataclass
class _Conversation:
    session: "Session"
    setup: Setup
    temperature: float

    def take(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if not re.fullmatch("/[a-z]+", command):  # A path is no command.
            question = line[1:] if line.startswith("//") else line
            self._answer(partial(self.session.ask, question), self.temperature)
        elif command == "/retry":
            default = self.temperature or _RETRY_TEMPERATURE
            self._answer(self.session.retry, _temperature(argument) if argument else default)
        elif line == "/undo":
            note(f"Took back: {self.session.undo().question}")
        elif line == "/reset":
            self.session.reset()
            note("Started over.")
        elif line == "/help":
            for text in _HELP:
                note(text)
        else:
            raise FovealError(f"{line} is not a command; /help lists them")

    def _answer(self, turn: Callable[..., "Answer"], temperature: float) -> None:
        before = self.session.turns
        try:
            turn(
                max_new_tokens=self.setup.max_new_tokens,
                temperature=temperature,
                on_text=self.setup.on_text,
                on_reasoning=self.setup.on_reasoning,
            )
        finally:
            if self.session.turns is not before:  # An interrupted answer counts too.
                self.setup.report(self.session.turns[-1])


def _temperature(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise FovealError(f"/retry takes a temperature, such as 0.7, not {text!r}")
    return value
