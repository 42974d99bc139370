"""`foveal ask`"""

import json
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from foveal.cli import options
from foveal.cli.console import ReadingProgress, note, printable
from foveal.engine.documents import STDIN, read_document
from foveal.errors import FovealError

if TYPE_CHECKING:
    from foveal.engine.answering import Answer


def ask(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Text files; - reads standard input.")
    ],
    question: Annotated[str, typer.Option("--question", "-q", help="What to ask.")],
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = "int8",
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 512,
    temperature: Annotated[
        float, typer.Option(min=0, callback=options.finite, help="0 takes the likeliest token.")
    ] = 0.0,
    system: Annotated[str | None, typer.Option(help="Replaces the system message.")] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question about documents."""
    if not question.strip():
        raise FovealError("the question is empty")
    if any("\ud800" <= character <= "\udfff" for character in question + (system or "")):
        raise FovealError("the question and the system message must be valid UTF-8")
    if files.count(STDIN) > 1:
        raise FovealError("standard input can be read only once; give - once")
    documents = [read_document(file) for file in files]

    threads = options.start_torch(threads)
    from foveal.engine.answering import answer
    from foveal.engine.checkpoint import Checkpoint
    from foveal.engine.prompt import build_prompt
    from foveal.hf.model import status

    checkpoint = Checkpoint(model)
    tokenizer = checkpoint.tokenizer()
    prompt = build_prompt(tokenizer, documents, question, system)
    checkpoint.check_prompt(prompt)
    if checkpoint.window:  # The last new token is never read back, so it needs no position.
        max_new_tokens = min(max_new_tokens, checkpoint.window - len(prompt) + 1)

    loaded = checkpoint.model(weights, threshold)
    report = status(loaded)
    exact_layers = [layer for layer in report.layers if layer.reason]
    if 0 < len(exact_layers) < len(report.layers):
        reasons = "; ".join(dict.fromkeys(str(layer.reason) for layer in exact_layers))
        note(f"{len(exact_layers)} of {len(report.layers)} layers use exact attention: {reasons}")
    with ReadingProgress(len(prompt) - 1) as progress:
        result = answer(
            loaded,
            tokenizer,
            prompt,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            on_chunk=progress.update,
            on_text=(lambda text: None) if as_json else _stream,
        )

    setup = {"kernel": report.kernel, "weights": weights, "threads": threads}
    if as_json:
        print(json.dumps({**_fields(result), "model": model, "threshold": threshold, **setup}))
    else:
        print(flush=True)
    cores = "1 thread" if threads == 1 else f"{threads} threads"
    note(f"{_summary(result)} | {report.kernel} kernel, {weights}, {cores}")


def _stream(text: str) -> None:
    text = printable(text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding
    print(text.encode(encoding, errors="replace").decode(encoding), end="", flush=True)


def _fields(result: "Answer") -> dict[str, object]:
    return {
        "answer": result.text,
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.prompt_tokens,
        "new_tokens": result.new_tokens,
        "prefill_tokens_per_second": result.prefill_speed,
        "decode_tokens_per_second": result.decode_speed,
        "exact_fraction": result.exact_fraction,
    }


def _summary(result: "Answer") -> str:
    speed = "" if result.decode_speed is None else f" at {result.decode_speed:.1f}/s"
    cut = " (stopped at the limit)" if result.finish_reason == "length" else ""
    return (
        f"{result.prompt_tokens} prompt tokens at {result.prefill_speed:.0f}/s | "
        f"{result.new_tokens} new tokens{speed}{cut} | "
        f"{result.exact_fraction:.1%} of keys attended exactly"
    )
