"""How often the needed passage is chosen from a folder of a million tokens, and how fast.

    python benchmarks/passages.py index     # Time and memory of the first question, and later ones.
    python benchmarks/passages.py recall    # Beside words alone and meaning alone.

The folder is made of this Python's reference topics and modules. A passage counts as chosen if an
excerpt holds the words that passages_questions.toml gives. No other right answer counts.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
import tomllib
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from common import FOLDER, SMOL, seconds
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from foveal.documents.store import Store
from foveal.retrieval.library import DEFAULT_EMBEDDER, Library
from foveal.retrieval.selection import fill

QUESTIONS = tomllib.loads(Path(__file__).with_name("passages_questions.toml").read_text("utf-8"))
BUDGETS = 2000, 4000, 8000, 16000
# All that a command does to choose passages, in a new process. It prints its memory and CPU time.
ASK = """
import pathlib, sys, time
from tokenizers import Tokenizer
from foveal import system
from foveal.retrieval.library import Library
folder, cache, embedder, tokenizer, question = sys.argv[1:]
tokenizer = Tokenizer.from_file(tokenizer)
library = Library([folder], cache=pathlib.Path(cache), embedder=embedder)
assert library.choose(question, lambda text: len(tokenizer.encode(text)))
print(system.peak_memory() / 1e6, time.process_time())
"""


def write_folder(folder: Path, tokens: int, count: Callable[[str], int]) -> None:
    """The files that are asked about come first. The last is cut at about `tokens`."""
    texts = {f"reference/{name}.txt": text for name, text in topics.items()}
    for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"):
        texts[f"modules/{path.name}"] = path.read_text("utf-8")
    asked = {file for part in QUESTIONS.values() for file, _, _ in part}
    for name in sorted(texts, key=lambda name: (Path(name).name not in asked, Path(name).name)):
        text, size = texts[name], count(texts[name])
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text[: len(text) * tokens // size], "utf-8")
        if (tokens := tokens - size) <= 0:
            break
    time.sleep(2)  # The index does not keep the text of a file that is younger.


def time_index(folder: Path, args: argparse.Namespace, tokenizer: str) -> None:
    store, costs = Store(folder.parent), []

    def ask(question: str) -> float:
        given = [folder, folder.parent, args.embedder, tokenizer, question]
        command = [sys.executable, "-W", "ignore:skipped", "-c", ASK, *given]
        return seconds(
            lambda: costs.append([*map(float, subprocess.check_output(command).split())])
        )

    if not args.keep:
        store.clear()
    first, *later = (ask(question) for _, question, _ in QUESTIONS["tuning"][: args.rounds + 1])
    size = store.usage().bytes / 1e6
    print(f"first question: {first:.1f} s, {costs[0][1]:.1f} s of CPU, {costs[0][0]:.0f} MB")
    print(f"index: {size:.1f} MB")
    spread = f"from {min(later):.2f} to {max(later):.2f}"
    print(f"later questions: {statistics.median(later):.2f} s ({spread}), {costs[-1][0]:.0f} MB")


def measure_recall(folder: Path, args: argparse.Namespace, count: Callable[[str], int]) -> None:
    warnings.filterwarnings("ignore", "skipped")
    library = Library([folder], cache=folder.parent, embedder=args.embedder)
    ranking, whole = library.prepare(), flat(" ".join(x.text for x in library.documents))
    # Another Python may word a paragraph otherwise.
    questions = [(x, words) for _, x, words in QUESTIONS[args.part] if words in whole]
    print(f"{len(library.documents)} files, {len(ranking.index):,} passages")
    print(f"{len(questions)} of {len(QUESTIONS[args.part])} questions have their answer here")

    def by(scores: Callable[[str], np.ndarray]) -> Callable[[str], Iterable[int]]:
        return lambda question: np.argsort(-scores(question), kind="stable").tolist()

    orders = {
        "BM25": by(ranking.index.words.scores),
        "meaning": by(ranking.meaning),
        "both": lambda question: ranking.order(question, ()),
    }
    print(f"{'tokens':8}", *(f"{budget:>11,}" for budget in BUDGETS))
    for name, order in orders.items():
        hits = np.zeros(len(BUDGETS), int)
        for question, words in questions:
            numbers = list(order(question))
            for at, budget in enumerate(BUDGETS):
                ranked = ((number, ranking.index.excerpt(number)) for number in numbers)
                hits[at] += any(words in flat(x.text) for x in fill(ranked, count, budget))
        print(f"{name:8}", *(f"{hit:4} ({hit / len(questions):4.0%})" for hit in hits))


def flat(text: str) -> str:
    return " ".join(text.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["index", "recall"])
    parser.add_argument("--tokens", type=int, default=1_000_000, help="by SmolLM2's tokenizer")
    parser.add_argument("--embedder", default=DEFAULT_EMBEDDER)
    parser.add_argument("--part", choices=QUESTIONS, default="held_out")
    parser.add_argument("--rounds", type=int, default=7, help="later questions to time")
    parser.add_argument("--keep", action="store_true", help="time with the index that is there")
    parser.add_argument("--folder", type=Path, default=FOLDER / "passages")
    args = parser.parse_args()
    tokenizer_file = hf_hub_download(SMOL, "tokenizer.json")
    tokenizer = Tokenizer.from_file(tokenizer_file)
    count = cache(lambda text: len(tokenizer.encode(text)))
    folder = args.folder / str(args.tokens) / "python"
    if not folder.exists():
        shutil.rmtree(draft := folder.with_name("draft"), ignore_errors=True)
        write_folder(draft, args.tokens, count)
        draft.rename(folder)
    if args.what == "index":
        time_index(folder, args, tokenizer_file)
    else:
        measure_recall(folder, args, count)


if __name__ == "__main__":
    main()
