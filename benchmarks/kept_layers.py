"""Recall, perplexity, memory and speed against how many layers a `local` conversion keeps.

quality  ranks the layers on the text's start, and measures each count on its held-out end
speed    times the same counts, prints the table of both, and draws it
"""

import argparse
import json
import statistics
from collections.abc import Sequence
from operator import and_
from pathlib import Path
from typing import Any

import numpy as np
from common import FOLDER, SMOL, seconds
from matplotlib.figure import Figure

from foveal.engine.sample import reference_text
from foveal.loading.checkpoint import load_tokenizer
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import DECODE_TOKENS, sample_ids
from foveal.tools.convert.choosing import Chooser, Windows
from foveal.tools.convert.comparison import PASSAGES, perplexity
from foveal.tools.convert.corpus import Corpus
from foveal.tools.convert.facts import REPORT, make_trials, recall

SINKS = 64
Row = dict[str, Any]


def quality(args: argparse.Namespace) -> dict[str, Any]:
    opened, tokens = open_model(args.model, DEFAULT_WEIGHTS), args.tokens or 2048
    text = args.text.read_text("utf-8") if args.text else reference_text()
    corpus = Corpus.of(load_tokenizer(args.model), text, min(tokens, 512))
    windows, layers = Windows(opened, args.window, SINKS), opened.num_layers
    ranking = args.ranking or Chooser(windows, corpus.training_ids, tokens).ranking()
    trials = make_trials(opened, corpus.held_out.tolist(), tokens, REPORT, args.contexts)
    passages = corpus.test_passages(tokens)[:PASSAGES]
    rows, original = [], []
    for count in sorted({*args.counts, layers}, reverse=True):
        harness = windows.harness(ranking[:count])
        found = recall(harness, trials)
        original = original or found
        row = {"kept": ranking[:count], "found": sum(found), "facts": len(found)}
        row["shared"] = sum(map(and_, found, original))
        row["perplexity"] = perplexity(harness, passages, lambda done: None)
        if count in args.spaced:
            spaced = ((np.arange(count) + 0.5) * layers / count).astype(int).tolist()
            row["spaced"] = sum(recall(windows.harness(spaced), trials))
        print(row, flush=True)
        rows.insert(0, row)
    return {"window": args.window, "tokens": tokens, "rows": rows}


def speed(args: argparse.Namespace, results: dict[str, Any]) -> None:
    opened, tokens, rows = (
        open_model(args.model, DEFAULT_WEIGHTS),
        args.tokens or 8176,
        results["rows"],
    )
    windows, ids = Windows(opened, results["window"], SINKS), sample_ids(opened, tokens)
    harnesses = [windows.harness(row["kept"]) for row in rows]
    for row, harness in zip(rows, harnesses, strict=True):
        row["prefill"] = tokens / seconds(lambda harness=harness: harness.prefill(ids[:tokens]))
        row["cache"] = harness.cache_bytes() / 1e6
    rounds = [  # They take turns, so that a slow moment falls on all alike.
        [harness.decode(ids[: tokens + 1], DECODE_TOKENS).seconds for harness in harnesses]
        for _ in range(args.rounds)
    ]
    print(f"{machine()}\nkept  found  shared  perplexity  cache MB  prefill/s  decode/s")
    for row, times in zip(rows, zip(*rounds, strict=True), strict=True):
        row["decode"] = 1 / statistics.median(times)
        print(
            f"{len(row['kept']):4}{row['found']:7}{row['shared']:8}{row['perplexity']:12.2f}"
            f"{row['cache']:10.2f}{row['prefill']:11.0f}{row['decode']:10.1f}"
        )
    if args.plot:
        plot(rows, results["tokens"], tokens, args.plot)


def plot(rows: Sequence[Row], quality_tokens: int, speed_tokens: int, path: Path) -> None:
    panels = {
        f"Facts found, of {rows[0]['facts']}": {"found": "chosen", "spaced": "evenly spaced"},
        f"Perplexity over {quality_tokens:,} tokens": {"perplexity": None},
        f"Cache at {speed_tokens:,} tokens, MB": {"cache": None},
        f"Decoding at {speed_tokens:,}, tokens/s": {"decode": None},
    }
    figure = Figure(figsize=(11, 2.7), layout="constrained")
    for axes, (title, series) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        for key, label in series.items():
            own = [row for row in rows if key in row]
            axes.plot([len(x["kept"]) for x in own], [x[key] for x in own], "o-", label=label)
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("layers that keep the index")
        axes.set_ylim(bottom=None if "perplexity" in series else 0)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(frameon=False, loc="upper left", fontsize="small")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("quality", "speed"))
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--results", type=Path, default=FOLDER / "kept_layers.json")
    parser.add_argument("--tokens", type=int, help="2048 for quality, and 8176 for speed")
    parser.add_argument("--text", type=Path, help="in place of the Python reference")
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--counts", type=int, nargs="+", default=[0, 7, 13, 18, 23])
    parser.add_argument("--spaced", type=int, nargs="*", default=[13], help="a control")
    parser.add_argument("--ranking", type=int, nargs="+", help="that of an earlier run")
    parser.add_argument("--contexts", type=int, default=8, help="of up to 16 facts each")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.what == "quality":
        args.results.parent.mkdir(parents=True, exist_ok=True)
        args.results.write_text(json.dumps(quality(args)), "utf-8")
    else:
        speed(args, json.loads(args.results.read_text("utf-8")))


if __name__ == "__main__":
    main()
