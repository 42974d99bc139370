"""`foveal batch`"""

import json
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foveal.cli import options
from foveal.cli.console import note
from foveal.documents.text import check_encoding
from foveal.errors import FovealError
from foveal.host.threads import set_threads
from foveal.progress import Step
from foveal.settings import DEFAULT_WEIGHTS, memory_size

if TYPE_CHECKING:
    from foveal.tools.batch.jobs import Job
    from foveal.tools.batch.run import Run

_RAY_THREADS = 2


def batch(
    file: Annotated[Path, typer.Argument(metavar="JOBS.jsonl", help="One question a line.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The results; a run resumes it.")],
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A column of the jobs to copy to the results; repeatable."
        ),
    ] = None,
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
    passages: options.Passages = False,
    parts: options.Parts = False,
    passage_tokens: options.PassageTokens = None,
    pages: options.Pages = None,
    exclude: options.Exclude = None,
    any_order: options.AnyOrder = False,
    embedder: options.Embedder = None,
    no_cache: options.NoCache = False,
    memory: options.Memory = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on Ray; `local` starts it here.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="On Ray.  [default: as many as fit]")
    ] = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Answer many questions about many documents."""
    from foveal.engine.store.folder import Folder
    from foveal.tools.batch.inputs import Inputs
    from foveal.tools.batch.jobs import Settings, read_jobs
    from foveal.tools.batch.results import ResultsFile
    from foveal.tools.batch.run import Run
    from foveal.tools.batch.tasks import Outcome, Task

    if ray is not None:
        options.need_extra("ray", "ray", "pyarrow")
    elif workers is not None:
        raise FovealError("--workers needs --ray")
    if encoding is not None:
        check_encoding(encoding)
    size = memory_size(memory, "--memory")
    settings = Settings(
        model,
        weights,
        threshold,
        encoding,
        size,
        system,
        max_new_tokens,
        temperature,
        schema=options.schema(schema),
        embedder=embedder,
        **options.prompting(reasoning, reasoning_budget, template_kwargs),
        **options.reading(whole, passages, parts, passage_tokens, pages, exclude, any_order),
    )
    jobs, inputs = read_jobs(file, settings, keep or ()), Inputs(model, file, output)

    def answer(tasks: Sequence[Task]) -> Generator[tuple[str, Outcome], None, None]:
        if ray is not None:
            from foveal.tools.batch.cluster import answer_on_ray

            with redirect_stdout(sys.stderr):  # Ray prints when a worker dies.
                yield from answer_on_ray(
                    tasks,
                    settings,
                    inputs,
                    address=ray,
                    workers=workers,
                    threads=threads or _RAY_THREADS,
                    cache=not no_cache,
                )
        else:
            set_threads(threads)
            from foveal.tools.batch.worker import Worker

            yield from Worker(settings, inputs, not no_cache).answer(tasks, show_forecast)

    def show_forecast(seconds: float) -> None:
        step.seconds_left = seconds
        step.advance(0)

    make_room = (lambda size: None) if no_cache else Folder().give_way
    with closing(ResultsFile(output, make_room)) as results:
        run = Run(jobs, settings, inputs, results)
        with Step("Answering", len(jobs), "jobs", len(run.resumed)) as step:
            run.answer(answer, step.update)
    _report(jobs, run, output, as_json)


def _report(jobs: Sequence["Job"], run: "Run", output: Path, as_json: bool) -> None:
    failed = [job for job in jobs if "error" in run.outcomes[job.key]]
    cut = [job for job in jobs if run.outcomes[job.key].get("finish_reason", "stop") != "stop"]
    reads = ((job, run.outcomes[job.key].get("read", {})) for job in jobs)
    partial = [job for job, read in reads if read.get("mode") == "passages"]
    answered, resumed = len(jobs) - len(failed), len(run.resumed)
    if as_json:
        counts = {"answered": answered, "cut": len(cut), "resumed": resumed, "stale": run.stale}
        print(json.dumps({**counts, "errors": len(failed), "from_passages": len(partial)}))
    short = f" in full and {len(cut)} cut short" if cut else ""
    before = f" ({resumed} of them before)" if resumed else ""
    note(f"{answered - len(cut)} of {len(jobs)} jobs answered{short}{before}, in {output}")
    if partial:
        note(
            f"{len(partial)} of the answers saw only some passages, first line {partial[0].line}; "
            f'for a question about everything, give its job "read": "parts"'
        )
    if cut:
        reason = run.outcomes[cut[0].key]["finish_reason"]
        note(f"warning: the first that was cut is line {cut[0].line}, with finish_reason {reason}")
    if failed:
        first = f"line {failed[0].line}: {run.outcomes[failed[0].key]['error']}"
        note(f"error: {len(failed)} failed, first {first}")
        raise typer.Exit(3)
