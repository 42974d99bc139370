"""How `ask` and `chat` show an answer, and what follows it."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from foveal.cli.console import aside, dimmed, note, printable, write
from foveal.cli.figures import figures_line, json_fields
from foveal.cli.streaming import AnswerStream
from foveal.progress import Step

if TYPE_CHECKING:
    from foveal.session.answer import Answer
    from foveal.session.session import Session


@dataclass
class Display:
    as_json: bool
    markdown: bool
    thoughts: bool
    stats: bool = True
    parts: str = "--parts"  # How the user asks for every part to be read.

    @contextmanager
    def streaming(self) -> Iterator[dict[str, Any]]:
        """Yields the listeners for one `ask` or `retry`, as its keywords."""
        waiting = Step("Answering")  # Until there is something to show.
        if self.as_json:
            with waiting:
                yield {}
            return
        stream, is_answered = AnswerStream(self.markdown, self.thoughts), False

        def show(write: Callable[[str], None], text: str) -> None:
            waiting.end()
            write(text)

        try:
            with waiting:
                yield {
                    "on_text": partial(show, stream.text),
                    "on_reasoning": partial(show, stream.reasoning),
                }
            is_answered = True
        finally:
            stream.close(is_answered)

    def report(self, answer: "Answer", session: "Session", max_new_tokens: int | None) -> None:
        """Follows an answer. Unless it is JSON or a terminal, stdout gets nothing more."""
        if self.as_json:
            print(json.dumps(json_fields(answer, session.model)), flush=True)
        elif sys.stdout.isatty():
            _show_sources(answer)
        if answer.read is not None and answer.read.mode != "whole":
            note(answer.read.line(self.parts))
        if answer.dropped is not None:
            note(answer.dropped.line())
        if self.stats:
            aside(figures_line(answer, session.model))
        warn_if_cut(answer.finish_reason, answer.new_tokens, max_new_tokens)
        if answer.schema is not None and answer.finish_reason != "stop":
            note("warning: the answer was cut short, so it may not be valid under the schema")


def _show_sources(answer: "Answer") -> None:
    lines = ["", "Sources:"] if answer.sources else []
    for number, source in enumerate(answer.sources, 1):
        place, quote = (printable(" ".join(text.split())) for text in (source.place, source.quote))
        quote = dimmed(f'"{quote}"', sys.stdout)
        lines.append(f"{number}. {place}: {quote}")
    write("".join(f"{line}\n" for line in lines), sys.stdout)


def warn_if_cut(finish_reason: str, new_tokens: int, max_new_tokens: int | None) -> None:
    """Explains an end that neither the model nor the user chose."""
    if finish_reason == "repetition":
        note(
            "warning: the answer is unfinished, as it kept repeating itself; ask in other words, "
            "or give --max-new-tokens to let it go on"
        )
    elif finish_reason == "length" and new_tokens != max_new_tokens:
        note("warning: the answer is unfinished, as the model's window or --memory is full")
