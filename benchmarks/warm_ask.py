"""What a whole `foveal ask` costs once its model is prepared and its document stored.

time: a one-token answer, against importing transformers' Llama, and against `--other`
memory: peak resident memory, against llama.cpp with Q8_0 weights and an f16 cache
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import FOLDER, FOVEAL, SMOL, gguf_file, ratio, reference_document

from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_WEIGHTS
from foveal.tools.bench.machine import machine

Command = list[str | Path]
IMPORT_LLAMA: Command = [sys.executable, "-c", "from transformers import LlamaForCausalLM"]
ANSWER_TOKENS = 32  # For `memory`.
# A child's peak counts its parent's memory, so a small process starts it.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


class Installation:
    """A `foveal` command with a cache folder of its own, in which it has stored the document."""

    def __init__(self, program: Path, folder: Path, file: Path, args: argparse.Namespace) -> None:
        self._start = ["env", f"FOVEAL_CACHE_DIR={folder}", program, "ask", file, "--json"]
        self._start += ["--model", args.model, "--threads", str(args.threads)]
        self._numbers = itertools.count(1)
        run(self.ask(1))

    def ask(self, new_tokens: int) -> Command:
        """The command for a question that was not asked before."""
        question = f"{next(self._numbers)}. Explain the assert statement at length."
        return [*self._start, "-q", question, "--max-new-tokens", str(new_tokens)]


def run(command: Command) -> tuple[float, float, list[str]]:
    """Returns the seconds until its first line and until its exit, and all its lines."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as child:
            lines = [child.stdout.readline()]
            first_line = time.perf_counter() - start
            lines += child.stdout
        if child.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    return first_line, time.perf_counter() - start, lines


def stored_share(line: str) -> str:
    answer = json.loads(line)
    return f"{answer['cached_tokens']} of {answer['prompt_tokens']} tokens stored"


def compare_times(installations: dict[str, Installation], rounds: int) -> None:
    runs = {name: [] for name in (*installations, "import")}
    for _ in range(rounds):
        for name, installation in installations.items():
            runs[name].append(run(installation.ask(1)))
        runs["import"].append(run(IMPORT_LLAMA))
    first = {name: [each[0] for each in own] for name, own in runs.items()}
    whole = {name: [each[1] for each in own] for name, own in runs.items()}
    for name in installations:
        print(
            f"{name}: token after {statistics.median(first[name]):.2f} s, exit after "
            f"{statistics.median(whole[name]):.2f} s; {stored_share(runs[name][-1][2][0])}"
        )
    print(f"importing transformers' Llama: {statistics.median(whole['import']):.2f} s")
    print(f"the whole command over that import: {ratio(whole['this'], whole['import'])}")
    if "other" in installations:
        print(f"times sooner than the other: {ratio(first['other'], first['this'])}")


def peak(command: Command) -> tuple[int, str]:
    """Returns the most bytes that the command had resident, and the JSON that it printed."""
    *lines, size = run([sys.executable, "-I", "-S", "-c", PRINT_PEAK, *command])[2]
    return int(size), next(line for line in lines if line.startswith("{"))


def llama_cpp(args: argparse.Namespace, context: int) -> Command:
    """llama.cpp at its leanest: flash attention, small batches and no vocabulary.

    It fills its whole cache with zeros as it starts. So, like a warm `ask`, it holds all the
    context's memory while it computes only a question and an answer.
    """
    sizes = f"-c {context} -npp 16 -ntg {ANSWER_TOKENS} -npl 1 -t {args.threads}"
    lean = "-b 16 -ub 16 -fa on -ctk f16 -ctv f16 --output-format jsonl"
    program = args.llama_cpp / "llama-batched-bench"
    return [program, "-m", gguf_file(args.model, args.gguf), *sizes.split(), *lean.split()]


def compare_memory(installations: dict[str, Installation], args: argparse.Namespace) -> None:
    sizes, notes = {name: [] for name in (*installations, "llama.cpp")}, {}
    for _ in range(args.rounds):
        for name, installation in installations.items():
            size, line = peak(installation.ask(ANSWER_TOKENS))
            sizes[name].append(size)
            notes[name] = stored_share(line)
        if args.llama_cpp:
            size, line = peak(llama_cpp(args, json.loads(line)["prompt_tokens"] + ANSWER_TOKENS))
            sizes["llama.cpp"].append(size)
            notes["llama.cpp"] = f"a cache of {json.loads(line)['n_kv_max']} tokens"
    for name, note in notes.items():
        print(f"{name}: {statistics.median(sizes[name]) / 1e6:.0f} MB; {note}")
    if args.llama_cpp:
        print(f"over llama.cpp's: {ratio(sizes['this'], sizes['llama.cpp'])}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["time", "memory"])
    parser.add_argument("--model", default=SMOL)
    # llama.cpp rounds its cache up to 256 tokens, so the whole prompt should end just below 2,048.
    parser.add_argument("--tokens", type=int, default=1920, help="of the document")
    parser.add_argument("--other", type=Path, help="another installation's `foveal` command")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, default=FOLDER, help="the folder for Q8_0 files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    set_threads(args.threads)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installation has its bytecode.
    print(f"{args.model}; {machine()}")

    with tempfile.TemporaryDirectory() as name:
        folder, file = Path(name), Path(name, "reference.txt")
        os.environ["FOVEAL_CACHE_DIR"] = str(folder / "this")
        open_model(args.model, DEFAULT_WEIGHTS).load(0)  # Prepares it.
        file.write_text(reference_document(args.model, args.tokens).text, "utf-8")
        programs = {"this": FOVEAL} | ({"other": args.other} if args.other else {})
        installations = {
            name: Installation(program, folder / name, file, args)
            for name, program in programs.items()
        }
        if args.measure == "time":
            compare_times(installations, args.rounds)
        else:
            compare_memory(installations, args)


if __name__ == "__main__":
    main()
