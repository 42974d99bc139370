"""`foveal convert`"""

import json
import statistics
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from foveal.cli import options
from foveal.cli.console import note, print_table, printable
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    import torch

    from foveal.tools.convert.comparison import Comparison
    from foveal.tools.convert.run import Conversion


@dataclass(frozen=True)
class _Defaults:
    window: int
    sinks: int
    layer_rate: float
    logit_rate: float


_DEFAULTS = {
    "local": _Defaults(256, 64, 0.0, 0.0),  # Its sinks hold a short system message.
    "linear": _Defaults(56, 8, 3e-2, 6e-3),
    "hybrid": _Defaults(256, 4, 3e-2, 6e-3),
    "orthros": _Defaults(128, 4, 1e-2, 3e-3),
}


def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    text: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="What to measure and train on; its last tenth is held out."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The converted model's folder.")
    ],
    to: Annotated[
        Literal["local", "linear", "hybrid", "orthros"], typer.Option(help="The new attention.")
    ] = "local",
    keep: Annotated[
        int | None,
        typer.Option(
            min=0, help="Layers that stay as they are.  [default: the fewest that keep recall]"
        ),
    ] = None,
    window: Annotated[
        int | None,
        typer.Option(min=1, help="Recent tokens attended exactly.  [default: 256, 56, 256 or 128]"),
    ] = None,
    sinks: Annotated[
        int | None,
        typer.Option(min=0, help="First tokens kept for good.  [default: 64, 8, 4 or 4]"),
    ] = None,
    softmax_every: Annotated[
        int | None,
        typer.Option(min=2, help="Softmax stays in every Nth layer of a hybrid.  [default: 4]"),
    ] = None,
    layer_steps: Annotated[int, typer.Option(min=0, help="Steps on each layer's output.")] = 80,
    logit_steps: Annotated[int, typer.Option(min=0, help="Steps on the logits.")] = 60,
    length: Annotated[int, typer.Option(min=8, help="Tokens in a training passage.")] = 512,
    batch_size: Annotated[int, typer.Option(min=1, help="Passages in a step.")] = 1,
    rate: Annotated[
        float, typer.Option(min=0, callback=options.finite, help="Multiplies the learning rates.")
    ] = 1.0,
    transfer: Annotated[
        float,
        typer.Option(min=0, callback=options.finite, help="Weight of the attention maps' loss."),
    ] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    device: Annotated[str, typer.Option(help="Where to train, such as cuda.")] = "cpu",
    report_tokens: Annotated[
        int, typer.Option(min=8, help="Tokens in each context that measures recall.")
    ] = 2048,
    weights: options.Weights = DEFAULT_WEIGHTS,
    exclude: options.Exclude = None,
    encoding: options.Encoding = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Give most of a model's layers cheaper attention, and report what that cost.

    Run the same command again to resume.
    """
    if softmax_every is not None and to != "hybrid":
        raise FovealError("--softmax-every is for --to hybrid")
    if text != "-" and output.resolve().is_relative_to(Path(text).resolve()):
        raise FovealError(f"{output} lies in the text to train on; give a folder outside {text}")
    content = "\n\n".join(
        part.text for part in options.documents([text], encoding, exclude=exclude)
    )
    set_threads(threads)
    with Step("Importing PyTorch"):
        from foveal.convert.converted import Recipe
        from foveal.convert.trainer import Schedule
        from foveal.loading.checkpoint import Checkpoint
        from foveal.tools.convert.comparison import compare
        from foveal.tools.convert.run import Conversion, Measuring

    usual, place = _DEFAULTS[to], _device(device)
    every = softmax_every or (4 if to == "hybrid" else 1)
    recipe = Recipe(to, window or usual.window, usual.sinks if sinks is None else sinks, every)
    rates = rate * usual.layer_rate, rate * usual.logit_rate
    steps = (0, 0) if to == "local" else (layer_steps, logit_steps)
    measuring = Measuring(keep, report_tokens, weights)
    schedule = Schedule(*steps, *rates, length, batch_size, transfer, seed)
    with Step(f"Opening {model}"):
        if (checkpoint := Checkpoint(model)).is_gguf:
            raise FovealError(f"{model} is a GGUF model; convert the original transformers model")
        conversion = Conversion(checkpoint, recipe, schedule, measuring, content, output)
    try:
        with Step(f"Converting {model}"):
            _train(conversion, place)
            note(f"Saved in {output}. Now measuring it.")
            report = compare(conversion)
    except KeyboardInterrupt:
        note("Stopped. Run the same command to go on from the last checkpoint.")
        raise
    if as_json:
        run = {"model": model, "output": str(output), "weights": weights}
        run |= asdict(conversion.recipe)
        training = {**asdict(schedule), "losses": conversion.losses}
        print(json.dumps({**run, **training, **asdict(report), "verdicts": report.verdicts}))
    else:
        _print(conversion, weights, report)


def _train(conversion: "Conversion", device: "torch.device") -> None:
    """Each stage is a step of its own, as the second's pace cannot be told from the first's."""
    first, total = conversion.schedule.layer_steps, conversion.schedule.steps
    for stage, reports in groupby(conversion.train(device), lambda report: report[1]):
        with Step(f"Training on {stage}", unit="steps") as step:
            for done, _, loss in reports:
                step.remark = f"loss {loss:.3g}"
                step.update(*((done, first) if done <= first else (done - first, total - first)))


def _device(name: str) -> "torch.device":
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FovealError(f"cannot train on {name!r}: {str(error).splitlines()[0]}") from error
    return torch.device(name)


def _print(conversion: "Conversion", weights: str, report: "Comparison") -> None:
    schedule, recipe, losses = conversion.schedule, conversion.recipe, conversion.losses
    tokens = schedule.steps * schedule.batch_size * schedule.length
    print(printable(f"{conversion.source.name} to {recipe.form}, trained on {tokens} tokens"))
    print(f"Layers that stay as they were: {', '.join(map(str, recipe.kept)) or 'none'}")
    stages = {
        "Layers' relative error": losses[: schedule.layer_steps],
        "KL from the original": losses[schedule.layer_steps :],
    }
    for name, own in stages.items():
        if own:
            tenth = max(len(own) // 10, 1)
            first, last = statistics.fmean(own[:tenth]), statistics.fmean(own[-tenth:])
            print(f"{name}: {first:.3g} at first, {last:.3g} at last")
    models = (report.before, report.after, report.control)
    print_table(
        f"With {weights} weights, on held-out text: perplexity in {report.passages} passages of "
        f"{report.passage_tokens} tokens, the rest at {report.context_tokens} tokens",
        ["", "before", "after", f"window of {report.control_window} only"],
        [
            ["perplexity", *(f"{m.perplexity:.2f}" for m in models)],
            ["needles found", *(f"{m.needles_found} of {report.needles}" for m in models)],
            ["cache, MB", *(f"{m.cache_bytes / 1e6:.2f}" for m in models)],
            ["prefill, tokens/s", *(f"{m.prefill_tokens_per_second:.0f}" for m in models)],
            ["decoding, tokens/s", *(f"{m.decode_tokens_per_second:.1f}" for m in models)],
        ],
    )
    print(*report.verdicts, sep="\n")
