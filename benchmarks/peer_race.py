"""Races Foveal's loop, without drafts, against ik_llama.cpp, OpenVINO GenAI and llama.cpp.

All read the same text and take turns. 8-bit weights meet Q8_0 and OpenVINO's int8; `int4` meets
Q4_K_M. A peer runs once for each of its settings, and its best counts for each figure. Rows are
appended to FILE as they are measured, and race_report.py makes tables of them.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from ceilings import Ceilings
from common import FOLDER, SMOL, gguf_file
from drivers import DriverError
from peers import IK, LLAMA_CPP, OPENVINO, llama_cpp_runner, openvino_folder, openvino_runner
from race_report import DENSE, FOVEAL, Row, append_row, read_rows, rival_kind, tables

from foveal.engine.request import Request
from foveal.engine.sampling import SamplingParams
from foveal.host.threads import set_threads
from foveal.loading.opened import open_model
from foveal.settings import DEFAULT_THRESHOLD, DEFAULT_WEIGHTS
from foveal.tools.bench.engine_runner import EngineRunner
from foveal.tools.bench.machine import machine
from foveal.tools.bench.race import DECODE_TOKENS, sample_ids
from foveal.tools.bench.workers import Worker

PREFILL_TURN = 2048  # Tokens.
DECODE_TURNS = 3
WARM_UP_TOKENS = 64
PAUSE = 0.02  # Seconds, for the threads of the engine before to stop spinning.

# Each has won some figure on the Zen 5 machine.
SETTINGS = {
    IK: [f"keys={kind},values={kind},merge=1,batch=2048" for kind in ("bf16", "q8_0")],
    OPENVINO: ["", "INFERENCE_PRECISION_HINT=f32,DYNAMIC_QUANTIZATION_GROUP_SIZE=128"],
    LLAMA_CPP: ["flash=0", "flash=1"],
}


class FovealRunner(EngineRunner):
    def forget(self) -> None:
        with self.harness.sequence() as sequence:
            sequence.truncate(0)

    def continuation(self, ids: Sequence[int], count: int) -> list[int]:
        deltas = self.harness.engine.stream(Request([ids], SamplingParams(temperature=0), count))
        return [token for delta in deltas for token in delta.tokens]


@dataclass(eq=False)
class Entrant:
    engine: str
    weights: str
    settings: str
    is_incremental: bool
    call: Callable[..., Any]  # Of a method of its runner, by name.

    def __str__(self) -> str:
        return f"{self.engine} {self.weights} {self.settings}".strip()


class Field:
    """One model's entrants. A peer that fails is reported, and the rest go on."""

    def __init__(self, model: str, args: argparse.Namespace, stack: ExitStack) -> None:
        self.entrants: list[Entrant] = []
        self._model, self._args, self._stack = model, args, stack
        for weights in args.weights:
            self._add_foveal(weights)
        for kind in dict.fromkeys(map(rival_kind, args.weights)):
            for peer, usual in SETTINGS.items():
                if (given := vars(args)[peer]) and (peer != OPENVINO or kind == "Q8_0"):
                    self._add_peer(peer, Path(given[0]), kind, given[1:] or usual)

    def turns(self, method: str, *arguments: Any, everyone: bool = True) -> dict[Entrant, Any]:
        """Each entrant's result. Without `everyone`, only of those that prefill in parts."""
        results = {}
        for entrant in [each for each in self.entrants if everyone or each.is_incremental]:
            time.sleep(PAUSE)
            try:
                results[entrant] = entrant.call(method, *arguments)
            except DriverError as error:
                print(f"{entrant} drops out: it {error}", flush=True)
                self.entrants.remove(entrant)
        return results

    def _add_foveal(self, weights: str) -> None:
        # Prepares the model here, so that the workers start warm.
        model, _ = open_model(self._model, weights).load(DEFAULT_THRESHOLD)
        self.operations = 2 * model.layer_weights_per_token
        del model
        thresholds = {"": DEFAULT_THRESHOLD} | ({DENSE: 0} if self._args.dense else {})
        for settings, threshold in thresholds.items():
            make = partial(FovealRunner, self._model, self._args.threads, weights, threshold)
            worker = self._stack.enter_context(closing(Worker(FOVEAL, make)))
            self.entrants.append(Entrant(FOVEAL, weights, settings, True, worker.call))

    def _add_peer(self, peer: str, path: Path, kind: str, choices: Sequence[str]) -> None:
        args = self._args
        if peer == OPENVINO:
            try:
                folder = openvino_folder(path, self._model, args.folder)
            except CalledProcessError:
                print(f"{peer} drops out: it cannot export {self._model}", flush=True)
                return
            kind, make = (
                "int8",
                partial(openvino_runner, path, folder, DECODE_TURNS * DECODE_TOKENS),
            )
        else:
            file = gguf_file(self._model, args.folder, kind, args.llama_quantize, args.threads)
            tokens = max(WARM_UP_TOKENS, *args.depths) + DECODE_TOKENS
            make = partial(llama_cpp_runner, peer, path, file, tokens)
        for settings in choices:
            runner = self._stack.enter_context(closing(make(args.threads, settings)))
            call = partial(lambda runner, method, *given: getattr(runner, method)(*given), runner)
            self.entrants.append(Entrant(peer, kind, settings, runner.is_incremental, call))


def one_round(
    field: Field, ids: Sequence[int], depths: Sequence[int], ceilings: Ceilings, **labels: str
) -> Iterator[Row]:
    """From an empty cache through `depths`, which ascend."""
    field.turns("forget")
    done = 0
    for depth in depths:
        for end in range((done // PREFILL_TURN + 1) * PREFILL_TURN, depth, PREFILL_TURN):
            field.turns("prefill", ids[:end], everyone=False)
        prefills, done = field.turns("prefill", ids[:depth]), depth
        turns = [field.turns("decode", ids[depth], DECODE_TOKENS) for _ in range(DECODE_TURNS)]
        time.sleep(PAUSE)
        bandwidth, peak = ceilings.bandwidth(), ceilings.peak()
        for entrant in field.entrants:
            yield Row(
                **labels,
                depth=depth,
                engine=entrant.engine,
                weights=entrant.weights,
                settings=entrant.settings,
                prefill=depth / prefills[entrant],
                decode=1 / statistics.median(turn[entrant].seconds for turn in turns),
                operations=field.operations,
                bytes_read=turns[0][entrant].bytes_read,
                peak=peak,
                bandwidth=bandwidth,
            )


def race(model: str, args: argparse.Namespace, ceilings: Ceilings, run: str) -> Iterator[Row]:
    opened = open_model(model, args.weights[0])
    ids = sample_ids(opened, max(WARM_UP_TOKENS, *args.depths))
    rounds = dict(sorted(zip(args.depths, args.rounds, strict=True)))
    with ExitStack() as stack:
        field = Field(model, args, stack)
        # The warm-up also shows whether each engine runs the model rightly.
        answers = field.turns("continuation", ids[:WARM_UP_TOKENS], DECODE_TOKENS)
        for entrant, tokens in answers.items():
            print(f"{entrant} writes {opened.tokenizer.decode(tokens)!r}", flush=True)
        for left in reversed(range(max(args.rounds))):  # Depths with fewer rounds join later.
            depths = [depth for depth, count in rounds.items() if count > left]
            labels = {"run": run, "machine": machine(), "model": Path(model).name}
            yield from one_round(field, ids, depths, ceilings, **labels)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="of JSON lines")
    add("--models", nargs="+", default=[SMOL])
    add("--depths", type=int, nargs="+", default=[512, 4096], help="of context, in tokens")
    add("--rounds", type=int, nargs="+", default=[3], help="for all depths, or for each")
    add("--weights", nargs="+", default=[DEFAULT_WEIGHTS])
    add("--dense", action="store_true", help="adds Foveal at threshold 0")
    for flag, peer, path in (
        ("--ik", IK, "SOURCE"),
        ("--openvino", OPENVINO, "ENVIRONMENT"),
        ("--llama-cpp", LLAMA_CPP, "SOURCE"),
    ):
        about = f"adds {peer}, by default with the settings {SETTINGS[peer]}"
        add(flag, dest=peer, nargs="+", metavar=(path, "SETTINGS"), help=about)
    add("--folder", type=Path, default=FOLDER, help="where the peers' weights are kept")
    add("--llama-quantize", default="llama-quantize", help="llama.cpp's program, for Q4_K_M")
    add("--threads", type=int, default=2)
    args = parser.parse_args()
    if len(args.rounds) == 1:
        args.rounds *= len(args.depths)
    if len(args.rounds) != len(args.depths):
        parser.error("--rounds takes one number, or one for each depth")
    return args


def main() -> None:
    args = parse_arguments()
    set_threads(args.threads)
    run = datetime.now().isoformat()
    with closing(Ceilings(args.threads)) as ceilings:
        for model in args.models:
            for row in race(model, args, ceilings, run):
                append_row(args.file, row)
                print(row, flush=True)
    print(f"\n{tables([row for row in read_rows(args.file) if row.run == run])}")


if __name__ == "__main__":
    main()
