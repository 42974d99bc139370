"""Reading a file of jobs. docs/batch.md has the fields."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foveal.errors import FovealError

_LONGEST_LINE = 64_000_000
_FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    "id": ((str, int), "a string or a whole number"),
    "question": ((str,), "a string"),
    "document": ((str,), "a path"),
    "documents": ((list,), "a list of paths"),
    "text": ((str,), "a string"),
    "system": ((str,), "a string"),
    "max_new_tokens": ((int,), "a whole number"),
    "temperature": ((int, float), "a number"),
    "seed": ((int,), "a whole number"),
}


@dataclass(frozen=True)
class Settings:
    """All that shapes the answers besides the jobs. A job may override the last three."""

    model: str
    weights: str
    threshold: float
    encoding: str | None
    system: str | None
    max_new_tokens: int
    temperature: float


@dataclass(frozen=True)
class Reading:
    """What comes before a question. Jobs that share it are answered together."""

    paths: tuple[str, ...] = ()
    text: str | None = None
    system: str | None = None


@dataclass(frozen=True)
class Job:
    line: int
    key: str  # Names the job and the settings, wherever its line moves.
    id: str | int | None = None
    error: str | None = None
    reading: Reading = field(default_factory=Reading)
    question: str = ""
    max_new_tokens: int = 1
    temperature: float = 0.0
    seed: int = 0


def read_jobs(path: Path, settings: Settings) -> list[Job]:
    """A bad line gives a job with an error."""
    jobs, seen, folder = [], Counter[bytes](), path.absolute().parent
    salt = json.dumps(asdict(settings), sort_keys=True).encode()
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                if len(line) == _LONGEST_LINE or (number == 1 and b"\0" in line[:100]):
                    raise FovealError(f"{path} is not JSON Lines in UTF-8, or has a line of 64 MB")
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    digest = hashlib.blake2b(salt + line, digest_size=8).digest()
                    seen[digest] += 1  # The same line twice is two jobs.
                    key = f"{digest.hex()}-{seen[digest]}"
                    jobs.append(_job(number, key, line, folder, settings))
    except OSError as error:
        raise FovealError(f"cannot read {path}: {error.strerror}") from error
    if not jobs:
        raise FovealError(f"{path} holds no jobs")
    return jobs


def grouped(jobs: Iterable[Job]) -> list[list[Job]]:
    groups: dict[Reading, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.reading, []).append(job)
    return list(groups.values())


def _job(number: int, key: str, line: bytes, folder: Path, settings: Settings) -> Job:
    try:
        data = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        return Job(number, key, error=f"the line is not JSON in UTF-8: {error}")
    if not isinstance(data, dict):
        return Job(number, key, error="the line is not a JSON object")
    data = {name: value for name, value in data.items() if value is not None}
    name = data.get("id") if type(data.get("id")) in (str, int) else None
    if problem := _problem(data):
        return Job(number, key, name, problem)
    paths = [data["document"]] if "document" in data else data.get("documents", [])
    reading = Reading(
        tuple(os.path.normpath(folder / path) for path in paths),
        data.get("text"),
        data.get("system", settings.system),
    )
    # Without a seed, a job still samples alike in any order and on any worker.
    seed = data.get("seed", int(key[:14], 16) + int(key.split("-")[1])) % 2**63
    most = data.get("max_new_tokens", settings.max_new_tokens)
    temperature = data.get("temperature", settings.temperature)
    return Job(number, key, name, None, reading, data["question"], most, temperature, seed)


def _problem(data: dict[str, Any]) -> str | None:
    for name, value in data.items():
        if name not in _FIELDS:
            return f"{name!r} is not a field; the fields are {', '.join(_FIELDS)}"
        if type(value) not in _FIELDS[name][0]:
            return f"{name} must be {_FIELDS[name][1]}"
    if "question" not in data:
        return "the job has no question"
    if len(data.keys() & {"document", "documents", "text"}) > 1:
        return "give only one of document, documents and text"
    paths = [data["document"]] if "document" in data else data.get("documents", [])
    if not all(isinstance(path, str) and path and "\0" not in path for path in paths):
        return "each document must be a path"
    return None
