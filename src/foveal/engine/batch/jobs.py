"""Reading a file of jobs. docs/batch.md has the fields."""

import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from foveal.errors import FovealError

_LONGEST_LINE = 64_000_000
_SOURCES = {"document", "documents", "text"}
_PATH = re.compile("[^\0\ud800-\udc7f\udd00-\udfff]+")  # The other surrogates stand for bytes.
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
    line: int = 0
    key: str = ""  # Names the job and the settings, wherever its line moves.
    id: str | int | None = None
    error: str | None = None
    reading: Reading = field(default_factory=Reading)
    question: str = ""
    max_new_tokens: int = 1
    temperature: float = 0.0
    seed: int | None = None


def read_jobs(path: Path, settings: Settings) -> list[Job]:
    """A bad line gives a job with an error."""
    jobs, seen, folder = [], Counter[str](), path.absolute().parent
    salt = settings.model, settings.weights, settings.threshold, settings.encoding
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                if len(line) == _LONGEST_LINE or (number == 1 and b"\0" in line[:100]):
                    raise FovealError(f"{path} is not JSON Lines in UTF-8, or has a line of 64 MB")
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    job = _job(line, folder, settings)
                    digest = _digest([salt, astuple(job)])
                    seen[digest] += 1  # The same line twice is two jobs.
                    # Without a seed, a job still samples alike in any order and on any worker.
                    usual = int(_digest([job.id, job.question, seen[digest]]), 16)
                    seed = (usual if job.seed is None else job.seed) % 2**63
                    jobs.append(
                        replace(job, line=number, key=f"{digest}-{seen[digest]}", seed=seed)
                    )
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


def _digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value).encode(), digest_size=8).hexdigest()


def _job(line: bytes, folder: Path, settings: Settings) -> Job:
    try:
        fields = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        return Job(error=f"the line is not JSON in UTF-8: {error}")
    if not isinstance(fields, dict):
        return Job(error="the line is not a JSON object")
    # pandas writes absent fields as null, and then the whole numbers of their column as 50.0.
    data: dict[str, Any] = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }
    name = data.get("id") if type(data.get("id")) in (str, int) else None
    if problem := _problem(data):
        return Job(id=name, error=problem)
    paths, text = _paths(data), data.get("text")
    if fields.keys() & _SOURCES and not (paths or (text or "").strip()):
        return Job(id=name, error="the job's document is null or empty")
    reading = Reading(
        tuple(os.path.normpath(folder / path) for path in paths),
        text,
        data.get("system", settings.system),
    )
    temperature = data.get("temperature", settings.temperature)
    return Job(
        id=name,
        reading=reading,
        question=data["question"],
        max_new_tokens=data.get("max_new_tokens", settings.max_new_tokens),
        temperature=float(temperature) if abs(temperature) < 1e300 else math.inf,
        seed=data.get("seed"),
    )


def _paths(data: dict[str, Any]) -> list[Any]:
    return [data["document"]] if "document" in data else list(data.get("documents", []))


def _problem(data: dict[str, Any]) -> str | None:
    for name, value in data.items():
        if name not in _FIELDS:
            return f"{name!r} is not a field; the fields are {', '.join(_FIELDS)}"
        if type(value) not in _FIELDS[name][0]:
            return f"{name} must be {_FIELDS[name][1]}"
    if "question" not in data:
        return "the job has no question"
    if len(data.keys() & _SOURCES) > 1:
        return "give only one of document, documents and text"
    if not all(isinstance(path, str) and _PATH.fullmatch(path) for path in _paths(data)):
        return "each document must be a path"
    return None
