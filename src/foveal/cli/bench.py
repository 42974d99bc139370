"""`foveal bench`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foveal.cli import options
from foveal.cli.console import print_table
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from foveal.tools.bench.race import Timing

USUAL_ENGINES = ("foveal", "dense", "transformers")
ENGINES = (*USUAL_ENGINES, "generate")
_COLUMNS = ["engine", "tokens", "prefill\ntokens/s", "decode\ntokens/s", "peak\nMB"]
_COLUMNS += ["cache\nkB/token", "read\nMB/token", "share of\nbandwidth"]


def bench(
    model: options.SmallModel = options.SMALL_MODEL,
    lengths: Annotated[str, typer.Option(help="Context lengths, with commas.")] = "512,2048,4096",
    engines: Annotated[
        str,
        typer.Option(
            help="dense is Foveal at threshold 0; transformers is unmodified; "
            "generate is its loop on a loaded model."
        ),
    ] = ",".join(USUAL_ENGINES),
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    threads: options.Threads = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the speeds in this file.")] = None,
    as_json: options.Json = False,
) -> None:
    """Time prefill and decoding against context length."""
    contexts = [int(part) if part.strip().isdecimal() else 0 for part in lengths.split(",")]
    if not all(0 < context < 1 << 24 for context in contexts):
        raise FovealError(f"--lengths takes token counts such as 512,4096, not {lengths!r}")
    names = [name.strip() for name in engines.split(",")]
    if not set(names) <= set(ENGINES):
        raise FovealError(f"--engines takes some of {','.join(ENGINES)}, not {engines!r}")

    set_threads(threads)
    with Step(f"Timing {model}"):
        from foveal.loading.opened import open_model
        from foveal.loading.weight_choice import AS_STORED
        from foveal.tools.bench import plot as plotting
        from foveal.tools.bench.machine import machine
        from foveal.tools.bench.race import Lineup, race, sample_ids
        from foveal.tools.harness import warn_if_converted

        if plot:
            plotting.check_plot(plot)
        opened = open_model(model, weights)
        warn_if_converted(opened)
        ids = sample_ids(opened, max(contexts))
        lineup = Lineup(model, opened.weights, threshold)
        contexts = lineup.lengths(contexts)
        timings = list(race({name: lineup.entrant(name) for name in names}, ids, contexts))

    title = f"{model}, {opened.weights}, threshold {threshold:g}\n{machine()}"
    if opened.weights == AS_STORED and "transformers" in names:
        title = f"transformers runs the file's weights in float32\n{title}"
    if as_json:
        rows = [{**asdict(timing), "bandwidth_share": timing.bandwidth_share} for timing in timings]
        setup = {"model": model, "weights": opened.weights, "threshold": threshold}
        print(json.dumps({**setup, "machine": machine(), "timings": rows}))
    else:
        print_timings(title, timings)
    if plot:
        with Step("Drawing the plot"):
            plotting.plot(timings, title, plot)


def print_timings(title: str, timings: Sequence["Timing"]) -> None:
    def scaled(value: float | None, unit: float, form: str) -> str:
        return "" if value is None else format(value / unit, form)

    rows = [
        [
            timing.engine,
            str(timing.tokens),
            f"{timing.tokens / timing.prefill_seconds:.1f}",
            f"{1 / timing.decode_seconds:.2f}",
            scaled(timing.peak_memory, 1e6, ".0f"),
            scaled(timing.cache_bytes_per_token, 1e3, ".1f"),
            scaled(timing.bytes_read_per_token, 1e6, ".0f"),
            scaled(timing.bandwidth_share, 1, ".0%"),
        ]
        for timing in timings
    ]
    print_table(f"{title}; memory reads at {timings[-1].bandwidth / 1e9:.1f} GB/s", _COLUMNS, rows)
