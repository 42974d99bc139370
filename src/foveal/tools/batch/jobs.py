"""Reading a file of jobs. docs/batch.md has the fields."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from foveal.errors import FovealError
from foveal.session.question import Question
from foveal.session.settings import Settings as SessionSettings
from foveal.settings import ReadMode
from foveal.text.messages import Effort
from foveal.tools.batch.schema import SOURCES, JobFields, parse_fields

_LONGEST_LINE = 64_000_000


@dataclass(frozen=True)
class Settings:
    """The command's options that affect answers. A job may override those that it has too.

    Fields with `compare=False` are left out of the jobs' keys.
    """

    model: str
    weights: str
    threshold: float
    encoding: str | None = None
    memory: int | None = field(default=None, compare=False)
    system: str | None = field(default=None, compare=False)
    max_new_tokens: int | None = field(default=None, compare=False)
    temperature: float = field(default=0.0, compare=False)
    schema: dict[str, Any] | None = None
    reasoning: bool | Effort | None = None
    reasoning_budget: int | None = None
    template_kwargs: dict[str, Any] | None = None
    read: ReadMode = field(default="auto", compare=False)
    pages: tuple[str, ...] | None = field(default=None, compare=False)
    exclude: tuple[str, ...] = field(default=(), compare=False)
    passage_tokens: int | None = None
    any_order: bool = False
    embedder: str | None = None

    @property
    def keyed(self) -> "Settings":
        """Both 8-bit formats count as one, so that results stored under int8 resume by default."""
        return replace(self, weights="int8") if self.weights == "rot8" else self

    @property
    def prompting(self) -> dict[str, Any]:
        """The arguments of `Session` that change how it asks."""
        names = ("reasoning", "reasoning_budget", "template_kwargs")
        return {name: getattr(self, name) for name in names}

    def for_session(self, context: "Context") -> SessionSettings:
        return SessionSettings(
            system=context.system,
            passage_tokens=self.passage_tokens,
            any_order=self.any_order,
            exclude=context.exclude,
            pages=context.pages or None,
            encoding=self.encoding,
            embedder=self.embedder,
            **self.prompting,
        )


@dataclass(frozen=True)
class Context:
    """The documents and system message of a question. Jobs that share them share one prefill."""

    paths: tuple[str, ...] = ()
    text: str | None = None
    system: str | None = None
    pages: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class Job:
    """One line of the jobs file. Its `key` names it in the results, wherever the line moves.

    The key is a digest of the fields of the job and of the settings, leaving out those that have
    `compare=False` or are at their default. So adding a field keeps stored results valid, but
    renaming one or changing its default does not.
    """

    id: str | int | None = None
    error: str | None = None
    reading: Context = Context()  # This name is part of stored keys.
    question: str = ""
    temperature: float = 0.0
    seed: int | None = None
    read: ReadMode = "auto"
    # An answer that ended by itself is the same under any limit that it fits in.
    max_new_tokens: int | None = field(default=None, compare=False)
    columns: dict[str, Any] = field(default_factory=dict, compare=False)  # Copied to the result.
    line: int = field(default=0, compare=False)
    key: str = field(default="", compare=False)
    repeat: int = field(default=1, compare=False)  # The same line twice is two jobs.

    @property
    def sampling_seed(self) -> int:
        """`seed`, or one derived from the job, so that order and worker change no answer."""
        usual = int(digest([self.id, self.question, self.repeat]), 16)
        return (usual if self.seed is None else self.seed) % 2**63

    def asked(self, settings: Settings) -> Question:
        limit, seed = self.max_new_tokens, self.sampling_seed
        return Question(self.question, settings.schema, limit, self.temperature, self.read, seed)


def read_jobs(path: Path, settings: Settings, keep: Sequence[str] = ()) -> list[Job]:
    """A bad line gives a job with an error. `keep` names the columns to copy to the results."""
    jobs, seen, folder = [], Counter[str](), path.absolute().parent
    salt = _named_fields(settings.keyed)
    if settings.schema is not None:  # A digest sorts keys, but their order shapes an answer.
        salt["schema"] = digest(json.dumps(settings.schema))
    for number, value in _values(path):
        if isinstance(value, str):
            job = Job(error=value)
        else:
            columns = {name: value.get(name) for name in keep}
            copied_only = set(keep) - JobFields.model_fields.keys()
            own = {name: x for name, x in value.items() if name not in copied_only}
            job = replace(_job(own, folder, settings), columns=columns)
        name = digest([salt, _named_fields(job)])
        seen[name] += 1
        jobs.append(replace(job, line=number, key=f"{name}-{seen[name]}", repeat=seen[name]))
    return jobs


def grouped(jobs: Iterable[Job]) -> list[list[Job]]:
    groups: dict[Context, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.reading, []).append(job)
    return list(groups.values())


def digest(value: Any) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def _named_fields(value: Any) -> Any:
    """The fields that enter a job's key: those that are compared and not at their default."""
    if not is_dataclass(value):
        return value
    return {
        each.name: _named_fields(getattr(value, each.name))
        for each in fields(value)
        if each.compare and getattr(value, each.name) != each.default
    }


def _values(path: Path) -> list[tuple[int, dict[str, Any] | str]]:
    """Returns each line's number, with its JSON object or else an error message."""
    lines = list(_lines(path))
    if not lines:
        raise FovealError(f"{path} holds no jobs")
    if lines[0][1].startswith(b"[") and lines[-1][1].endswith(b"]"):
        raise FovealError(
            f"{path} is a JSON array, not one job a line; `jq -c '.[]'` converts it, "
            f"and pandas writes jobs with to_json(orient='records', lines=True)"
        )
    values = [(number, _object(line)) for number, line in lines]
    if lines[0][1] == b"{" and lines[-1][1] == b"}":
        raise FovealError(f"{path} spreads a job over several lines; `jq -c .` converts it")
    if all(isinstance(value, str) for _, value in values):
        raise FovealError(
            f"{path} is not JSON Lines, with one object a line; line {lines[0][0]}: {values[0][1]}"
        )
    return values


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                if number == 1 and b"\0" in line[:100]:
                    raise FovealError(f"{path} is not JSON Lines in UTF-8; save it as UTF-8")
                if len(line) == _LONGEST_LINE:
                    raise FovealError(f"line {number} of {path} is over the limit of 64 MB")
                if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                    yield number, line
    except OSError as error:
        raise FovealError(f"cannot read {path}: {error.strerror}") from error


def _object(line: bytes) -> dict[str, Any] | str:
    try:
        value = json.loads(line.decode())
    except (ValueError, RecursionError) as error:
        return f"the line is not JSON in UTF-8: {error}"
    return value if isinstance(value, dict) else "the line is not a JSON object"


def _job(given: dict[str, Any], folder: Path, settings: Settings) -> Job:
    # pandas writes absent fields as null, and then the whole numbers of their column as 50.0.
    data: dict[str, Any] = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in given.items()
        if value is not None
    }
    name = data.get("id") if type(data.get("id")) in (str, int) else None
    try:
        own = parse_fields(data)
    except FovealError as error:
        return Job(id=name, error=str(error))
    if given.keys() & SOURCES and not (own.paths or (own.text or "").strip()):
        return Job(id=name, error="the job's document is null or empty")
    paths = tuple(_shortest(folder / path) for path in own.paths)
    temperature = settings.temperature if own.temperature is None else own.temperature
    system = settings.system if own.system is None else own.system
    # The command's pages and exclusions are about files, and so mean nothing to a job without any.
    pages = _tuple(own.pages, (settings.pages or ()) if paths else ())
    exclude = _tuple(own.exclude, settings.exclude if paths else ())
    return Job(
        id=name,
        reading=Context(paths, own.text, system, pages, exclude),
        read=own.read or settings.read,
        question=own.question,
        max_new_tokens=data.get("max_new_tokens", settings.max_new_tokens),
        temperature=float(temperature) if abs(temperature) < 1e300 else math.inf,
        seed=own.seed,
    )


def _tuple(own: str | list[str] | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return usual if own is None else (own,) if isinstance(own, str) else tuple(own)


def _shortest(path: Path) -> str:
    """The path without `..`, unless that names another file, as it may after a link."""
    short = os.path.normpath(path)
    same = ".." not in path.parts or os.path.realpath(short) == os.path.realpath(path)
    return short if same else str(path)
