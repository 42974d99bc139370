"""What `ask` and `chat` share: opening a session, and showing its answers."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TextIO

from foveal.cli import options
from foveal.cli.console import note, printable
from foveal.host.threads import set_threads
from foveal.settings import WeightChoice, memory_size

if TYPE_CHECKING:
    from foveal.session.answer import Answer
    from foveal.session.session import Session

_ENDS = {
    "stop": "",
    "length": " (stopped at the limit)",
    "repetition": " (stopped in a loop)",
    "interrupted": " (interrupted)",
}


@dataclass
class Setup:
    model: str
    weights: WeightChoice
    threshold: float
    threads: int | None
    as_json: bool
    memory: str | None = None
    draft: str | None = None
    max_new_tokens: int | None = None
    # These two are known once the session is open.
    converted: bool = False
    weights_used: str = ""
    _is_reasoning: bool = False  # Whether its last line on stderr is still open.

    def open(
        self,
        files: Sequence[str],
        encoding: str | None,
        system: str | None,
        cache: bool,
        prompting: dict[str, Any],
    ) -> "Session":
        memory = memory_size(self.memory, "--memory")
        documents = options.documents(files, encoding)  # Mistakes here need not wait for a model.
        self.threads = set_threads(self.threads)
        from foveal.session.session import Session

        session = Session(
            self.model,
            documents,
            system=system,
            weights=self.weights,
            threshold=self.threshold,
            cache=cache,
            memory=memory,
            draft=self.draft,
            **prompting,
        )
        self.converted, self.weights_used = session.model.is_converted, session.model.weights
        return session

    @property
    def on_text(self) -> Callable[[str], None] | None:
        return None if self.as_json else self._show_text

    @property
    def on_reasoning(self) -> Callable[[str], None] | None:
        return None if self.as_json else self._show_reasoning

    def report(self, answer: "Answer") -> None:
        """Ends an answer: its JSON or a line end on stdout, and its figures on stderr."""
        from foveal.host.native import lib

        self._end_reasoning()
        new, cached = answer.new_tokens, answer.cached_tokens
        prefill = (answer.prompt_tokens - cached) / answer.prefill_seconds
        decode = (new - 1) / answer.decode_seconds if new > 1 else None
        fields = {
            "answer": answer.text,
            "reasoning": answer.reasoning,
            "finish_reason": answer.finish_reason,
            "prompt_tokens": answer.prompt_tokens,
            "cached_tokens": cached,
            "new_tokens": new,
            "reasoning_tokens": answer.reasoning_tokens,
            "first_token_seconds": answer.prefill_seconds,
            "prefill_tokens_per_second": prefill,
            "decode_tokens_per_second": decode,
            "exact_fraction": answer.exact_fraction,
            "drafted_tokens": answer.drafted_tokens,
            "accepted_tokens": answer.accepted_tokens,
            "kernel": lib.kernel(),
            "model": self.model,
            "threshold": self.threshold,
            "weights": self.weights_used,
            "threads": self.threads,
        }
        print(json.dumps(fields) if self.as_json else "", flush=True)
        reading = f" at {prefill:.0f}/s"
        if cached:
            reading = f" ({cached} cached) in {answer.prefill_seconds:.2f} s"
        speed = "" if decode is None else f" at {decode:.1f}/s"
        if answer.reasoning_tokens:
            speed += f", {answer.reasoning_tokens} of them reasoning"
        if self.draft:
            speed += f", {answer.accepted_tokens} of {answer.drafted_tokens} drafted ones accepted"
        cores = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        exact = f"{answer.exact_fraction:.1%} of keys attended exactly"
        note(
            f"{answer.prompt_tokens} prompt tokens{reading} | "
            f"{new} new tokens{speed}{_ENDS[answer.finish_reason]} | "
            f"{'converted attention' if self.converted else exact} | "
            f"{lib.kernel()} kernel, {self.weights_used}, {cores}"
        )
        warn_if_cut(answer.finish_reason, new, self.max_new_tokens)
        if answer.schema is not None and answer.finish_reason != "stop":
            note("warning: the answer was cut short, so it may not be valid under the schema")

    def _show_text(self, text: str) -> None:
        self._end_reasoning()
        _stream(text, sys.stdout)

    def _show_reasoning(self, text: str) -> None:
        self._is_reasoning = True
        _stream(text, sys.stderr)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            _stream("\n\n", sys.stderr)


def warn_if_cut(finish_reason: str, new_tokens: int, max_new_tokens: int | None) -> None:
    """Explains an end that neither the model nor the user chose."""
    if finish_reason == "repetition":
        note(
            "warning: the answer is unfinished, as it kept repeating itself; ask in other words, "
            "or give --max-new-tokens to let it go on"
        )
    elif finish_reason == "length" and new_tokens != max_new_tokens:
        note("warning: the answer is unfinished, as the model's window or --memory is full")


def _stream(text: str, file: TextIO) -> None:
    text = printable(text) if file.isatty() else text
    encoding = file.encoding or "utf-8"  # A StringIO has none.
    text = text.encode(encoding, errors="replace").decode(encoding)
    print(text, end="", file=file, flush=True)
