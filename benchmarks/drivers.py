"""Programs that answer each line of input with a line of numbers: peers, and the ceilings."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from common import FOLDER


class DriverError(Exception):
    """The program ended without an answer."""


class Driver:
    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (until `close`)
        self._process = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, **(env or {})},
            text=True,
        )

    def ask(self, *words: object) -> list[float]:
        with suppress(BrokenPipeError):
            print(*words, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return [float(word) for word in answer.split()]
        status = self._process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-3:]
        raise DriverError(" ".join([f"ended with status {status}:", *last]))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()


def compiled(name: str, *flags: object) -> Path:
    """A program from a C++ file in this folder. It is kept until the file or the flags change."""
    source, options = Path(__file__).with_name(name), [str(flag) for flag in flags]
    digest = sha256(repr((source.read_text(), options)).encode()).hexdigest()
    program = FOLDER / f"{source.stem}-{digest[:12]}"
    if not program.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-std=c++17", "-O2", source, "-o", program, *options], check=True)
    return program
