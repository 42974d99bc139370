"""`foveal ask`"""

from typing import Annotated

import typer

from foveal.cli import options
from foveal.cli.answers import Display
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.settings import DEFAULT_WEIGHTS, memory_size


def ask(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Documents or folders; - reads standard input."),
    ],
    question: Annotated[str, typer.Option("--question", "-q", help="What to ask.")],
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = 0.0,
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
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    draft: options.Draft = None,
    threads: options.Threads = None,
    raw: options.Raw = False,
    as_json: options.Json = False,
) -> None:
    """Answer a question about documents."""
    if not question.strip():
        raise FovealError("the question is empty")
    keywords = {
        "memory": memory_size(memory, "--memory"),
        **options.prompting(reasoning, reasoning_budget, template_kwargs),
        **options.reading(whole, passages, parts, passage_tokens, pages, exclude, any_order),
    }
    wanted = options.schema(schema)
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
        **keywords,
    )
    display = Display(as_json, markdown=not raw and wanted is None, thoughts=not hide_reasoning)
    with display.streaming() as listeners:
        answer = session.ask(
            question,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            schema=wanted,
            **listeners,
        )
    display.report(answer, session, max_new_tokens)
