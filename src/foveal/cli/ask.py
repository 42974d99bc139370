"""`foveal ask`"""

from typing import Annotated

import typer

from foveal.cli import options
from foveal.cli.answers import Setup
from foveal.errors import FovealError
from foveal.settings import DEFAULT_WEIGHTS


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
    template_kwargs: options.TemplateKwargs = None,
    encoding: options.Encoding = None,
    whole: options.Whole = False,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    draft: options.Draft = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Answer a question about documents."""
    if not question.strip():
        raise FovealError("the question is empty")
    setup = Setup(model, weights, threshold, threads, as_json, memory, draft, max_new_tokens)
    prompting = options.prompting(reasoning, reasoning_budget, template_kwargs)
    prompting["read"] = "whole" if whole else "auto"
    wanted = options.schema(schema)
    session = setup.open(files, encoding, system, not no_cache, prompting)
    answer = session.ask(
        question,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        on_text=setup.on_text,
        schema=wanted,
        on_reasoning=setup.on_reasoning,
    )
    setup.report(answer)
