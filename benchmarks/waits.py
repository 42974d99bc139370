"""What a user sees while waiting: runs whole commands in a pseudo-terminal, and reads the screen.

For each command it prints the time to the first output and the longest silence. For each of its
steps it prints the worst error of the time left that was shown once a tenth was done, as a share of
the true time left, and of the step's whole time. Times are shown in whole seconds, so the last few
are not judged.
"""

import argparse
import os
import re
import shlex
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pexpect
from common import FOVEAL, SMOL
from fpdf import FPDF

from foveal.engine.sample import reference_text
from foveal.settings import parse_size
from foveal.tools.bench.machine import machine

JUDGED_SECONDS = 3
ASK = "-q 'What does assert do?' --max-new-tokens 8 -m {model}"
# In order: a command finds what the earlier ones have downloaded, prepared and stored.
COMMANDS = {
    "help": "--help",
    "pull": "pull {model}",
    "list": "list",
    "int4": "pull {model} --weights int4",
    "prefill": f"ask long.txt {ASK} --whole",
    "stored": f"ask long.txt {ASK} --whole",
    "pdf": f"ask book.pdf {ASK} --passage-tokens 500 --embedder none",
    "folder": f"ask code {ASK} --passage-tokens 500",
    "parts": f"ask longer.txt {ASK} --parts",
    "inspect": "inspect long.txt -m {model} --max-tokens 3072 -o page.html",
    "check": "check long.txt -m {model} --max-tokens 1024",
    "bench": "bench -m {model} --lengths 1024,2048",
    "convert": "convert {model} --to linear --text longer.txt -o converted --length 128 "
    "--layer-steps 12 --logit-steps 8 --report-tokens 512",
}
_LINE = re.compile(r"(?P<name>.*?)(?: \[[#-]+\]|:) (?P<facts>.*\d:\d\d:\d\d (left|so far))")
_SHARE = re.compile(r"([\d.]+(?: [MG]B)?)/([\d.]+(?: [MG]B)?)|(\d+)%")
_LEFT = re.compile(r"(\d+):(\d\d):(\d\d) left")


@dataclass(frozen=True)
class Frame:
    time: float
    step: str | None  # None for any other output, and for an erased line.
    share: float | None = None
    seconds_left: int | None = None


def frame_of(at: float, line: str) -> Frame:
    if not (match := _LINE.match(line)):
        return Frame(at, None)
    count, left = _SHARE.match(match["facts"]), _LEFT.search(match["facts"])
    share = None
    if count and count[3]:
        share = int(count[3]) / 100
    elif count:
        share = parse_size("done", count[1]) / parse_size("total", count[2])
    seconds = left and 3600 * int(left[1]) + 60 * int(left[2]) + int(left[3])
    return Frame(at, match["name"].removesuffix("..."), share, seconds)


def watch(arguments: list[str], folder: Path, environment: dict[str, str]) -> list[Frame]:
    """The last frame is the command's exit."""
    start, frames, said = time.perf_counter(), [], ""
    child = pexpect.spawn(str(FOVEAL), arguments, cwd=folder, env=environment, dimensions=(40, 160))
    while True:
        try:
            text = child.read_nonblocking(1 << 16, timeout=None).decode(errors="replace")
        except pexpect.EOF:
            break
        said = (said + text)[-500:]
        frames += [frame_of(time.perf_counter() - start, x) for x in text.split("\r") if x]
    frames.append(Frame(time.perf_counter() - start, None))
    child.close()
    if child.exitstatus != 0:
        raise SystemExit(f"foveal {shlex.join(arguments)} failed: {said}")
    return frames


def steps_of(frames: list[Frame]) -> Iterator[tuple[str, float, float, float]]:
    """Each step that can be judged: its name, its seconds and its estimate's two worst errors.

    A step with a total that shows no estimate counts as wholly wrong.
    """
    own: list[Frame] = []
    for frame in frames:
        if own and (frame.step != own[-1].step or (frame.share or 0) < (own[-1].share or 0)):
            end = (own[-1].time + frame.time) / 2
            errors = [
                ((x.seconds_left or 0) - (end - x.time), end - x.time)
                for x in own
                if end - x.time >= JUDGED_SECONDS
                and (x.seconds_left is not None if x.share is None else x.share >= 0.1)
            ]
            if errors:
                seconds = end - own[0].time
                of_left = max((error / left for error, left in errors), key=abs)
                of_whole = max((error / seconds for error, _ in errors), key=abs)
                yield own[0].step, seconds, of_left, of_whole
            own = []
        if frame.step is not None:
            own.append(frame)


def write_inputs(folder: Path, scale: float) -> None:
    text = reference_text()
    (folder / "long.txt").write_text(text[: int(28_000 * scale)], "utf-8")
    (folder / "longer.txt").write_text(text[: int(60_000 * scale)], "utf-8")
    (folder / "code").mkdir()
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[: int(40 * scale)]:
        (folder / "code" / file.name).write_bytes(file.read_bytes())
    book, lines = FPDF(), text.encode("ascii", "ignore").decode().splitlines()
    book.set_font("helvetica", size=9)
    for page in range(int(1000 * scale)):
        book.add_page()
        for row in range(50):
            book.text(10, 15 + 5 * row, lines[(50 * page + row) % len(lines)])
    book.output(folder / "book.pdf")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commands", nargs="*", help=f"some of: {', '.join(COMMANDS)}")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--scale", type=float, default=1, help="of the documents' sizes")
    parser.add_argument("--download", action="store_true", help="into an empty Hub cache")
    args = parser.parse_args()
    print(f"{args.model}; {machine()}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, args.scale)
        environment = os.environ | {"FOVEAL_CACHE_DIR": str(folder / "cache"), "TERM": "xterm"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installation has its bytecode.
        if args.download:
            environment["HF_HUB_CACHE"] = str(folder / "hub")
        for command in args.commands or COMMANDS:
            line = COMMANDS[command].format(model=shlex.quote(args.model))
            frames = watch(shlex.split(line), folder, environment)
            before, after = max(
                pairwise([Frame(0, None), *frames]), key=lambda x: x[1].time - x[0].time
            )
            print(
                f"{command}: first output after {frames[0].time:.2f} s, longest silence "
                f"{after.time - before.time:.2f} s from {before.time:.1f} s, "
                f"in all {frames[-1].time:.1f} s"
            )
            for step, seconds, of_left, of_whole in steps_of(frames):
                errors = f"{of_left:+.0%} of the time left, {of_whole:+.0%} of the whole"
                print(f"    {step}: {seconds:.0f} s; at worst {errors}", flush=True)


if __name__ == "__main__":
    main()
