"""`foveal inspect`"""

import json
import os
import re
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foveal.cli import options
from foveal.cli.answers import warn_if_cut
from foveal.cli.console import note, print_table, printable
from foveal.documents.document import check_text
from foveal.documents.folders import files_in
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS
from foveal.tools.output import Output

if TYPE_CHECKING:
    from foveal.tools.inspect.report import Report

# How every release's page.html begins.
_PAGE = re.compile(
    rb'<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n)*<title>[^<]* foveal inspect</title>'
)


def inspect(
    file: options.File,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PAGE", help="Write a self-contained HTML page."),
    ] = None,
    question: Annotated[
        str | None, typer.Option("--question", "-q", help="Answer it, and show the sources.")
    ] = None,
    model: options.Model = options.DEFAULT_MODEL,
    weights: options.Weights = DEFAULT_WEIGHTS,
    threshold: options.Threshold = options.DEFAULT_THRESHOLD,
    max_tokens: options.MaxTokens = None,
    max_new_tokens: options.MaxNewTokens = None,
    samples: Annotated[int, typer.Option(min=1, help="The queries to average over.")] = 256,
    pages: options.Pages = None,
    exclude: options.Exclude = None,
    encoding: options.Encoding = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """See where a model's attention goes in a text."""
    if question is not None:
        check_text("the question", question)
        if not question.strip():
            raise FovealError("the question is empty")
    source = Path("/dev/stdin" if file == "-" else file)
    if output is not None:
        options.need_extra("plot", "plotly")
        _check_output(output, source)
    documents = options.documents([file], encoding, pages, exclude)
    set_threads(threads)
    with Step(f"Inspecting {model}"):
        from foveal.loading.opened import open_model
        from foveal.tools.inspect import run

        report, text = run.inspect(
            open_model(model, weights),
            threshold,
            documents,
            question,
            max_tokens=max_tokens,
            max_new_tokens=max_new_tokens,
            samples=samples,
        )
    try:
        if as_json:
            print(json.dumps(asdict(report)))
        else:
            _print(report)
        if report.answer is not None:
            warn_if_cut(report.answer.finish_reason, len(report.answer.tokens), max_new_tokens)
    finally:  # Neither a closed pipe nor a full disk costs both results.
        if output is not None:
            _write(report, text, output, source)


def _check_output(output: Path, source: Path) -> None:
    """Fails now, and not after a long read."""
    with suppress(OSError):  # Whatever is wrong with either path is reported where it is opened.
        if source.is_dir() and Path(os.path.realpath(output)).is_relative_to(source.resolve()):
            raise FovealError(f"{output} is among the documents; write the page outside {source}")
        if output.is_file() and output.samefile(source):
            raise FovealError(f"{output} is the document itself; name another file for the page")
    _page_file(output).check()


def _write(report: "Report", text: str, output: Path, source: Path) -> None:
    from foveal.tools.inspect.page import render

    with warnings.catch_warnings(action="ignore"):  # Reading has already named what is skipped.
        inner = [source / name for name in files_in(source)] if source.is_dir() else []
    with Step("Drawing the page"):
        page = render(report, text).encode(errors="replace")
    _page_file(output).write(page, sources=[source, *inner])  # The page holds all their text.
    note(f"Wrote {output}")


def _page_file(path: Path) -> Output:
    return Output(path, "a page from `foveal inspect`", lambda start: bool(_PAGE.match(start)))


def _print(report: "Report") -> None:
    from foveal.tools.inspect.report import PER_HEAD, mean, routes_needed, shown

    forms = dict.fromkeys(PER_HEAD, ".1%") | {"attention_distance": ",.0f"}
    rows = [
        [
            str(number),
            *(shown(mean([layer], name), form) for name, form in forms.items()),
            shown(layer.outliers["largest"], ",.1f"),
            shown(layer.outliers["kurtosis"], ".3g"),
            "/".join(shown(routes_needed(curve), "d") for curve in layer.routing.values()),
        ]
        for number, layer in enumerate(report.layers)
    ]
    rows.append(["all", *(shown(report.means[name], form) for name, form in forms.items())])
    print_table(
        f"{report.model}, {report.weights}, threshold {report.threshold:g}\n"
        f"Means over heads and {report.samples} of {report.tokens} positions",
        ["layer", "heavy", "exact", "coded", "sink", "distance", "largest", "kurtosis", "routes"],
        rows,
    )
    print(
        "heavy, exact: keys that matter, and those attended exactly\n"
        "coded, sink: weight left to the codes, and on the sink\n"
        "routes: for 90% of the messages' energy, signed/stochastic/realisable"
    )
    if report.answer is not None:
        cut = "" if report.answer.finish_reason == "stop" else " (unfinished)"
        print(printable(f"\n{report.answer.text}{cut}"))
        print("\nPassages, with their share of what it read:")
        for passage in report.answer.passages:
            print(printable(f"{passage.weight:5.1%}  {' '.join(passage.text.split())}"))
