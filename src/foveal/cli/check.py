"""`foveal check`"""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from foveal.cli import options
from foveal.cli.console import print_table
from foveal.documents.document import joined
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS

if TYPE_CHECKING:
    from foveal.tools.check.run import Report


def check(
    file: options.File,
    model: options.SmallModel = options.SMALL_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_tokens: options.MaxTokens = None,
    pages: options.Pages = None,
    exclude: options.Exclude = None,
    encoding: options.Encoding = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure what Foveal changes on a model and a text."""
    document = joined(options.documents([file], encoding, pages, exclude))
    set_threads(threads)
    with Step(f"Checking {model}"):
        from foveal.loading.weight_choice import choose_weights
        from foveal.tools.check import run

        chosen = choose_weights(model, weights)
        report = run.check(
            model, document, weights=chosen, threshold=threshold, max_tokens=max_tokens
        )
    if as_json:
        counts = ("queries", "heavy_keys", "missed_keys", "mean_error")
        fields = {**asdict(report), "audit": {key: getattr(report.audit, key) for key in counts}}
        print(json.dumps({"model": model, "threshold": threshold, **fields}))
    else:
        _print(f"{model}, {chosen}, threshold {threshold:g}", report)
    if report.audit.missed_keys:
        raise typer.Exit(3)


def _print(setup: str, report: "Report") -> None:
    drifts = {"attention": report.attention, "weights": report.weights, "both": report.combined}
    print_table(
        f"{setup}\nAgainst {report.baseline}, at {report.positions} of {report.tokens} positions",
        ["changed", "mean KL", "p99 KL", "top-1 agreement"],
        [
            [name, f"{d.mean_kl:.2g}", f"{d.p99_kl:.2g}", f"{d.top1_agreement:.1%}"]
            for name, d in drifts.items()
            if d is not None
        ],
    )
    words = {True: "found", False: "missed"}
    print_table(
        "Facts planted in the text",
        ["depth", "unmodified", "Foveal"],
        [[f"{n.depth:.0%}", words[n.dense], words[n.foveal]] for n in report.needles],
    )
    print(f"Keys attended exactly: {report.exact_fraction:.1%}")
    audit = report.audit
    if audit.queries:
        print(
            f"Audit of {audit.queries} queries: {audit.missed_keys} of {audit.heavy_keys} heavy "
            f"keys missed; mean error of a head's output {audit.mean_error:.2%}"
        )
    if audit.missed_keys:
        print("The recall promise was broken. That is a bug in Foveal; please report it.")
    if report.index_unused:
        print(f"The index was not tested: {report.index_unused}.")
