"""`foveal chat`"""

from typing import Annotated, Any

import typer

from foveal.cli import options
from foveal.cli.answers import Display
from foveal.cli.console import note
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS, memory_size


def chat(
    context: typer.Context,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE...]", help="Documents or folders.")
    ] = None,
    go_on: Annotated[
        bool, typer.Option("--continue", "-c", help="Resume the chat that was saved last.")
    ] = False,
    resume: Annotated[
        str | None, typer.Option("--resume", "-r", metavar="NAME", help="Resume a saved chat.")
    ] = None,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Save only on /save; --no-cache implies it.")
    ] = False,
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = 0.0,
    system: options.System = None,
    reasoning: options.Reasoning = None,
    reasoning_budget: options.ReasoningBudget = None,
    hide_reasoning: options.HideReasoning = False,
    template_kwargs: options.TemplateKwargs = None,
    whole: options.Whole = False,
    passages: options.Passages = False,
    parts: options.Parts = False,
    passage_tokens: options.PassageTokens = None,
    pages: options.Pages = None,
    exclude: options.Exclude = None,
    any_order: options.AnyOrder = False,
    embedder: options.Embedder = None,
    encoding: options.Encoding = None,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    draft: options.Draft = "auto",
    threads: options.Threads = None,
    raw: options.Raw = False,
    as_json: options.Json = False,
) -> None:
    """Talk with a model, about documents if you give any."""
    from foveal.cli.chat import folder
    from foveal.cli.chat.conversation import Conversation, Saving
    from foveal.cli.chat.loop import converse, is_interactive
    from foveal.cli.chat.opening import open_new, open_saved

    paths = [source for source in options.sources(files or []) if isinstance(source, str)]
    if "-" in (files or []):
        raise FovealError("chat reads its questions from standard input; give documents as files")
    if go_on and resume is not None:
        raise FovealError("--continue and --resume exclude each other; give one")
    path = folder.latest() if go_on else None if resume is None else folder.find(resume)
    local: dict[str, Any] = {
        "cache": not no_cache,
        "memory": memory_size(memory, "--memory"),
        "draft": draft,
    }
    choices: dict[str, Any] = {
        "model": model,
        "temperature": temperature,
        "max_new_tokens": max_new_tokens,
        "weights": weights,
        "threshold": threshold,
        "system": system,
        "encoding": encoding,
        "embedder": embedder,
        **options.prompting(reasoning, reasoning_budget, template_kwargs),
        **options.reading(whole, passages, parts, passage_tokens, pages, exclude, any_order),
    }
    with Step("Starting"):
        set_threads(threads)
        if path is None:
            opened = open_new(paths, **choices, **local)
        else:
            opened = open_saved(path, paths, **_given(context, choices), **local)
    saving: Saving = "always" if is_interactive() else "once named"
    display = Display(as_json, markdown=not raw, thoughts=not hide_reasoning, parts="/parts")
    conversation = Conversation(opened, display, "on request" if no_save or no_cache else saving)
    if path is not None and is_interactive():
        conversation.recap()
    if is_interactive():
        note(f"Ask away. /help lists the commands. {conversation.saving_line()}")
    if not converse(conversation, remember=not no_cache) and not is_interactive():
        raise typer.Exit(1)


def _given(context: typer.Context, choices: dict[str, Any]) -> dict[str, Any]:
    """The choices that were typed, and so replace those of a saved chat."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    if typed & {"whole", "passages", "parts"}:
        typed.add("read")
    return {name: value for name, value in choices.items() if name in typed}
