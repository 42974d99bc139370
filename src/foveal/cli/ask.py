"""`foveal ask`"""

import os
import shlex
from contextlib import nullcontext
from typing import Annotated

import typer

from foveal.cli import options
from foveal.cli.answers import Display
from foveal.cli.piped import has_own_input
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS, memory_size


def ask(
    context: typer.Context,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Documents or folders; - reads standard input."),
    ] = None,
    question: Annotated[
        str | None, typer.Option("--question", "-q", help="What to ask.  [required]")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = 0.0,
    best_of: options.BestOf = None,
    steer: options.Steer = None,
    steer_weight: options.SteerWeight = None,
    system: options.System = None,
    schema: options.Schema = None,
    reasoning: options.Reasoning = None,
    reasoning_budget: options.ReasoningBudget = None,
    hide_reasoning: options.HideReasoning = False,
    template_kwargs: options.TemplateKwargs = None,
    encoding: options.Encoding = None,
    whole: options.Whole = False,
    passages: options.Passages = False,
    parts: options.Parts = False,
    passage_tokens: options.PassageTokens = None,
    pages: options.Pages = None,
    exclude: options.Exclude = None,
    any_order: options.AnyOrder = False,
    embedder: options.Embedder = None,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    draft: options.Draft = "auto",
    threads: options.Threads = None,
    raw: options.Raw = False,
    as_json: options.Json = False,
) -> None:
    """Answer a question, about documents or on its own."""
    if question is None:
        context.fail(f"give the question with -q or --question, as in: {_example(files or [])}")
    if not question.strip():
        raise FovealError("the question is empty")
    keywords = {
        "memory": memory_size(memory, "--memory"),
        **options.prompting(reasoning, reasoning_budget, template_kwargs),
        **options.reading(whole, passages, parts, passage_tokens, pages, exclude, any_order),
    }
    wanted = options.schema(schema)
    files = files or (["-"] if has_own_input() else [])
    is_typed = "-" in files and os.isatty(0)  # A step would be drawn over the typing.
    with nullcontext() if is_typed else Step("Starting"):
        set_threads(threads)
        from foveal.session.session import Session

        session = Session(
            model,
            options.sources(files),
            system=system,
            weights=weights,
            threshold=threshold,
            cache=not no_cache,
            draft=draft,
            encoding=encoding,
            embedder=embedder,
            **keywords,
        )
    steering = options.steering(steer, steer_weight)
    display = Display(as_json, markdown=not raw and wanted is None, thoughts=not hide_reasoning)
    with display.streaming() as listeners:
        answer = session.ask(
            question,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            schema=wanted,
            best_of=best_of,
            steer=steering,
            **listeners,
        )
    display.report(answer, session, max_new_tokens)


def _example(arguments: list[str]) -> str:
    """The command that was probably meant, with whatever names no file as its question."""
    files = [x for x in arguments if x == "-" or os.path.lexists(x)]
    words = " ".join(x for x in arguments if x not in files)
    return shlex.join(["foveal", "ask", *files, "-q", words or "What is this about?"])
