"""Options that commands share."""

import json
import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from foveal import settings
from foveal.cli import config
from foveal.documents.document import Document
from foveal.documents.sources import STDIN, read_documents
from foveal.errors import FovealError
from foveal.loading.names import full_name
from foveal.progress import Step
from foveal.system import expand_wildcards

if TYPE_CHECKING:
    from foveal.decode.options import Steering

DEFAULT_MODEL = "ibm-granite/granite-3.3-2b-instruct"  # docs/choosing.md says why.
# For the commands that also hold their model in float32, where the default would take 10 GB.
SMALL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_THRESHOLD = settings.DEFAULT_THRESHOLD


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


def default_model() -> str:
    return full_name(config.chosen_model() or DEFAULT_MODEL)


def _model(context: typer.Context, name: str) -> str:
    source = context.get_parameter_source("model")
    return default_model() if source and source.name == "DEFAULT" else full_name(name)


File = Annotated[str, typer.Argument(metavar="FILE", help="A document; - reads standard input.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Read only the start of the text.")]
_NAMES = "A short name (see foveal list --all), a Hugging Face name, a folder or a GGUF"
Model = Annotated[
    str,
    typer.Option("--model", "-m", callback=_model, help=f"{_NAMES}. foveal default sets yours."),
]
SmallModel = Annotated[str, typer.Option("--model", "-m", callback=full_name, help=f"{_NAMES}.")]
Threshold = Annotated[
    float,
    typer.Option(
        min=0,
        max=1,
        callback=finite,
        help="Keys with at least this softmax weight are attended exactly; 0 is dense attention.",
    ),
]
Weights = Annotated[
    settings.WeightChoice,
    typer.Option(
        help="rot8 is the faster and closer of the 8-bit formats; int4 is the smallest; "
        "float32 keeps the originals. "
        "A GGUF keeps its own types, unless this is float32."
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="[default: the cores, within the container's CPU quota]"),
]
MaxNewTokens = Annotated[
    int | None,
    typer.Option(min=1, help="The longest answer.  [default: until the model ends it, or loops]"),
]
Temperature = Annotated[
    float, typer.Option(min=0, callback=finite, help="0 takes the likeliest token.")
]
BestOf = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=settings.MAX_SAMPLES,
        metavar="N",
        help="Write N answers together, and let the model choose by comparing each pair.",
    ),
]
Steer = Annotated[
    str | None,
    typer.Option(metavar="MODEL[:LABEL]", help="A classifier or reward model to steer towards."),
]
SteerWeight = Annotated[
    float | None, typer.Option(help="How hard to steer; below 0 steers away.  [default: 1]")
]
System = Annotated[str | None, typer.Option(help="Replaces the system message.")]
Encoding = Annotated[str | None, typer.Option(help="Of text files.  [default: detected]")]
NoCache = Annotated[
    bool, typer.Option("--no-cache", help="Neither use nor add to the prefix store and the index.")
]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most memory for the cache, such as 600MB; exact rows then stay in a file.",
    ),
]
Draft = Annotated[
    str,
    typer.Option(
        metavar="auto|none|MODEL",
        help="For the same text in fewer passes: guesses from the text itself, or also from a "
        "smaller model or a trained drafter's folder.",
    ),
]
Schema = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON schema, to which the answer is held.")
]
ReasoningChoice = Literal["on", "off", "low", "medium", "high"]
Reasoning = Annotated[
    ReasoningChoice | None,
    typer.Option(help="Whether a model that can think does so, or how hard."),
]
ReasoningBudget = Annotated[
    int | None,
    typer.Option(min=0, metavar="TOKENS", help="Let the model think, for at most so long."),
]
TemplateKwargs = Annotated[
    str | None, typer.Option(metavar="JSON", help="Further variables for the chat template.")
]
Whole = Annotated[
    bool, typer.Option("--whole", help="Read the documents whole, or fail if they do not fit.")
]
Passages = Annotated[
    bool, typer.Option("--passages", help="Read only the passages that bear on the question.")
]
Parts = Annotated[
    bool, typer.Option("--parts", help="Read every part in turn, as a summary or a count needs.")
]
PassageTokens = Annotated[
    int | None, typer.Option(min=1, metavar="TOKENS", help="How much to read as passages.")
]
Pages = Annotated[
    list[str] | None,
    typer.Option(metavar="[FILE:]RANGES", help="Only these pages, such as 1-5,9; repeatable."),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB", help="Skip these files in folders, as .gitignore would; repeatable."
    ),
]
AnyOrder = Annotated[
    bool,
    typer.Option("--any-order", help="Let documents change places, so that less is read again."),
]
Raw = Annotated[bool, typer.Option("--raw", help="On a terminal, leave Markdown as written.")]
HideReasoning = Annotated[
    bool, typer.Option("--hide-reasoning", "--hidethinking", help="Do not show the reasoning.")
]
Embedder = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The model that ranks passages; none ranks by words alone."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def sources(files: Sequence[str]) -> list[str | Literal[0]]:
    if files.count("-") > 1:
        raise FovealError("standard input can be read only once; give - once")
    return [STDIN if file == "-" else file for file in expand_wildcards(files)]


def documents(
    files: Sequence[str],
    encoding: str | None,
    pages: list[str] | None = None,
    exclude: list[str] | None = None,
) -> list[Document]:
    return read_documents(sources(files), encoding, pages=pages or None, exclude=exclude or ())


def schema(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    from foveal.cli.schema_file import read_schema

    return read_schema(path)


def steering(name: str | None, weight: float | None) -> "Steering | None":
    if name is None:
        if weight is not None:
            raise FovealError("--steer-weight needs a model to steer by; give --steer too")
        return None
    with Step(f"Loading {name}"):
        from foveal.decode.options import Steering
        from foveal.loading.reward import load_reward

        return Steering(load_reward(name), weight=1.0 if weight is None else weight)


def prompting(
    reasoning: ReasoningChoice | None, budget: int | None, template_kwargs: str | None
) -> dict[str, Any]:
    """The arguments of `Session` for these options."""
    try:
        variables = json.loads(template_kwargs or "{}")
    except (ValueError, RecursionError) as error:
        raise FovealError(f"--template-kwargs is not JSON: {error}") from None
    if not isinstance(variables, dict):
        raise FovealError('--template-kwargs takes an object, such as {"enable_thinking": false}')
    return {
        "reasoning": {"on": True, "off": False}.get(reasoning or "", reasoning),
        "reasoning_budget": budget,
        "template_kwargs": variables or None,
    }


def reading(
    whole: bool,
    passages: bool,
    parts: bool,
    passage_tokens: int | None,
    pages: list[str] | None,
    exclude: list[str] | None,
    any_order: bool,
) -> dict[str, Any]:
    """The arguments of `Session` for these options."""
    flags = {"whole": whole, "passages": passages, "parts": parts}
    modes = [mode for mode, is_given in flags.items() if is_given]
    if len(modes) > 1:
        raise FovealError(f"--{modes[0]} and --{modes[1]} exclude each other; give one")
    if whole and passage_tokens is not None:
        raise FovealError("--whole reads no passages; leave out --passage-tokens")
    return {
        "read": modes[0] if modes else "auto",
        "passage_tokens": passage_tokens,
        "pages": tuple(pages) if pages else None,
        "exclude": tuple(exclude or ()),
        "any_order": any_order,
    }


def need_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise FovealError(f"this needs {module}: pip install 'foveal[{extra}]'")
