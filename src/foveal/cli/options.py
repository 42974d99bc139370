"""Options that commands share."""

import math
import os
import sys
from typing import Annotated, Literal

import typer

from foveal.engine.cpu import usable_threads

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_THRESHOLD = 0.01


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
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
    Literal["int8", "float32"], typer.Option(help="int8 is faster; float32 keeps the originals.")
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="[default: the cores, within the container's CPU quota]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def start_torch(threads: int | None) -> int:
    """Imports torch and sets its threads. Returns their number."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    import torch

    # PyTorch's own default counts physical cores, but knows nothing of quotas.
    torch.set_num_threads(threads or usable_threads(torch.get_num_threads()))
    return torch.get_num_threads()
