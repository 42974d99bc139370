"""The files that answers are made from, and digests that change when their contents do."""

import hashlib
import os
import re
import secrets
import stat
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from foveal.documents.exclusion import Exclusion
from foveal.documents.folders import files_in
from foveal.documents.limits import MAX_CONTAINER
from foveal.errors import FovealError
from foveal.loading.gguf.source import GgufSource
from foveal.loading.hub.receipts import recording
from foveal.loading.source import Source
from foveal.tools.batch.jobs import digest

_RESULT = re.compile(rb'\{"job": "[0-9a-f]{16}-\d+", "line": \d')  # How any results file starts.
# Weights, settings, tokenizer and template, but not the logs and notes that may lie beside them.
_MODEL_FILES = re.compile(
    r".*\.(safetensors|bin|jinja|tiktoken|spm|codes|model(\.v\w+)?)"
    r"|.*(config|index|token|tekken|template).*\.json|(vocab|merges)\.\w+"
)
_CLOCK_TICK_NS = 2 * 10**9  # On the coarsest file systems, two writes this close get one time.


class Inputs:
    """The model and the documents of one run."""

    def __init__(self, model: str, jobs: Path, output: Path) -> None:
        # Absolute, since a Ray worker starts in another folder.
        is_path = os.path.exists(model)  # noqa: PTH110 (never raises)
        self.model = str(Path(model).absolute()) if is_path else model
        self._jobs, self._output = os.path.realpath(jobs), os.path.realpath(output)
        self._known: dict[tuple[int, ...], str] = {}  # Digests, by a file's identity and times.
        self._run_id = secrets.token_hex(8)
        self._logs: list[os.stat_result] = []  # Where this process's stdout and stderr go.
        for descriptor in (1, 2):
            with suppress(OSError):
                self._logs.append(os.fstat(descriptor))

    def is_output(self, path: str | Path) -> bool:
        return os.path.realpath(path) == self._output

    def leave_out(self, path: Path) -> bool:
        """Whether a file in a folder is this run's jobs or log, or the results of any run."""
        with suppress(OSError), path.open("rb") as file:
            info = os.fstat(file.fileno())
            if _RESULT.match(file.read(64)) or any(os.path.samestat(info, x) for x in self._logs):
                return True
        return os.path.realpath(path) in (self._jobs, self._output)

    def documents_digest(self, paths: Sequence[str], exclude: Sequence[str] = ()) -> str:
        own = [Path(path) for path in paths if not self.is_output(path)]
        try:
            exclusion = Exclusion(exclude, own)
        except FovealError:  # Its jobs will say why.
            return digest(None)
        return digest([self._document_digests(path, exclusion) for path in own])

    def model_digest(self) -> str:
        """A digest of a folder's or a GGUF's files, or of a Hub model's revision. It loads none."""
        files = self.model_files()
        if GgufSource.of(self.model):
            return digest([self._file_digest(file) for file in files])
        if os.path.isabs(self.model):  # noqa: PTH117 (a name is no path)
            return digest([(file.name, self._file_digest(file)) for file in files])
        return digest(files[0].parent.name)  # The cache names a snapshot's folder by its commit.

    def model_files(self) -> list[Path]:
        """The files that a folder's model or a GGUF loads from, or else the Hub's `config.json`."""
        if gguf := GgufSource.of(self.model):
            return gguf.fetch(self.model)
        folder = Path(self.model)
        try:
            if folder.is_absolute() and (folder / "config.json").is_file():
                found = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
                return sorted(x for x in found if _MODEL_FILES.fullmatch(x.name) and x.is_file())
            # A warm start runs the revision that was last downloaded, so the Hub is not asked.
            snapshot = Source.of(self.model).folder()
            if snapshot and (snapshot / "config.json").is_file():
                return [snapshot / "config.json"]
            from huggingface_hub import hf_hub_download

            with recording(Source.of(self.model).root, "config.json".__eq__):
                return [Path(hf_hub_download(self.model, "config.json"))]
        except Exception as error:  # The Hub's errors share no base.
            from foveal.loading.checkpoint import Checkpoint

            Checkpoint(self.model)  # Raises, with the cause in plain words.
            raise FovealError(f"cannot open the model {self.model}: {error}") from error

    def _document_digests(self, path: Path, exclusion: Exclusion) -> object:
        """A file's digest, or the name and digest of each file that is read from a folder."""
        try:
            if not path.is_dir():
                return "" if exclusion.has_file(path) else self._file_digest(path, MAX_CONTAINER)
            with warnings.catch_warnings(action="ignore"):  # The reader names what it skips.
                listed = files_in(path, exclusion.within(path))
            names = [name for name in listed if not self.leave_out(path / name)]
        except (OSError, FovealError):
            return None
        files = ((name.as_posix(), self._file_digest(path / name, MAX_CONTAINER)) for name in names)
        return sorted(file for file in files if file[1])

    def _file_digest(self, path: Path, largest: float = float("inf")) -> str:
        """A digest of the contents: "" if empty or unreadable, and the size if over `largest`."""
        try:
            info = path.stat()
            if not stat.S_ISREG(info.st_mode):  # Looking into a pipe would empty it.
                return self._run_id
            if not 0 < info.st_size <= largest:
                return str(info.st_size or "")
            version = (info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
            if version in self._known:
                return self._known[version]
            settled = time.time_ns() - max(info.st_ctime_ns, info.st_mtime_ns) > _CLOCK_TICK_NS
            with path.open("rb") as file:
                contents = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        except OSError:
            return ""
        if settled:
            self._known[version] = contents
        return contents

    def __getstate__(self) -> dict[str, object]:
        """A Ray worker looks at its own copies: inode numbers mean nothing on another node."""
        return {**vars(self), "_known": {}}
