"""Options that commands share."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Annotated

import typer

from foveal import settings
from foveal.documents.document import Document
from foveal.documents.sources import STDIN, read_documents
from foveal.errors import FovealError

DEFAULT_MODEL = "ibm-granite/granite-3.3-2b-instruct"  # docs/choosing.md says why.
# For the commands that also hold their model in float32, where the default would take 10 GB.
SMALL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_THRESHOLD = settings.DEFAULT_THRESHOLD


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


File = Annotated[str, typer.Argument(metavar="FILE", help="A document; - reads standard input.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="Read only the start of the text.")]
Model = Annotated[
    str,
    typer.Option(
        help="A Hugging Face name, a folder, a GGUF file, REPO:QUANT or Ollama's NAME:TAG."
    ),
]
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
System = Annotated[str | None, typer.Option(help="Replaces the system message.")]
Encoding = Annotated[str | None, typer.Option(help="Of text files.  [default: detected]")]
NoCache = Annotated[
    bool, typer.Option("--no-cache", help="Neither use the prefix store nor add to it.")
]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The most memory for the cache, such as 600MB; exact rows then stay in a file.",
    ),
]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="lookup|DIR",
        help="Verify several tokens in a pass, drafted from the documents or by a trained drafter.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def documents(files: Sequence[str], encoding: str | None) -> list[Document]:
    if files.count("-") > 1:
        raise FovealError("standard input can be read only once; give - once")
    return read_documents([STDIN if file == "-" else file for file in files], encoding)


def need_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise FovealError(f"this needs {module}: pip install 'foveal[{extra}]'")
