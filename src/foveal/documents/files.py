"""The text of one file, and its copy in the index."""

import json
import os
import stat
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Literal

from foveal.documents.document import Document, paged
from foveal.documents.kinds import SAMPLE, kind_of
from foveal.documents.limits import MAX_CONTAINER, MAX_TEXT, NoTextError, TooLargeError
from foveal.documents.store import Store
from foveal.documents.text import check_is_text, decode, with_newlines, without_pictures
from foveal.errors import FovealError
from foveal.host.digest import digest

_MARKDOWN_SUFFIXES = {".md", ".markdown", ".mdx", ".qmd", ".rmd", ""}
_ARCHIVE_SUFFIXES = {".zip", ".jar", ".whl", ".npz", ".pt", ".pth", ".ckpt", ".bin", ".keras"}
# Some file systems count time so coarsely that a file this young could change and keep its times.
_SETTLED_SECONDS = 2
_LABEL = "\0"  # Stands for the file in a stored warning, since its path may be spelled otherwise.


@dataclass
class Contents:
    text: str | list[str] = ""  # That of each page, if it has pages.
    is_converted: bool = False
    warnings: list[str] = field(default_factory=list)
    # What a folder's file lost: all, as it has no text or holds a private key, or its passwords.
    loss: Literal["no text", "key", "passwords"] | None = None

    def document(self, name: str) -> Document:
        """Gives the warnings too."""
        for message in self.warnings:
            warnings.warn(message, stacklevel=1)
        if isinstance(self.text, str):
            return Document(_valid(name), self.text, has_lines=not self.is_converted)
        return paged(_valid(name), self.text)


def read_file(path: Path, encoding: str | None, store: Store, in_folder: bool = False) -> Contents:
    """Reads a file, unless the store has it as it is now. In a folder it loses its secrets."""
    label = str(path)
    with explained(label), path.open("rb") as file:
        info, real = os.fstat(file.fileno()), path.absolute()
        key = digest(["text", str(real), encoding, in_folder])
        identity = [info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns]
        if stored := store.get(key):
            known, fields = json.loads(stored)
            if known == identity:
                contents = Contents(**fields)
                contents.warnings = [x.replace(_LABEL, label) for x in contents.warnings]
                return contents
            store.put(key, b"", real)  # The old text goes, even if the new one is not kept.
        is_settled = time.time() - max(info.st_mtime, info.st_ctime) >= _SETTLED_SECONDS
        if in_folder:
            contents = _in_folder(path, file, encoding)
        else:
            contents = contents_of(label, file, encoding, path.suffix.lower())
    # A text file that is named alone is as quick to read as its copy.
    is_slow = in_folder or contents.is_converted
    if is_slow and is_settled and stat.S_ISREG(info.st_mode) and info.st_size:
        fields = vars(contents) | {
            "warnings": [x.replace(label, _LABEL, 1) for x in contents.warnings]
        }
        store.put(key, json.dumps([identity, fields]).encode(), real)
    return contents


def _in_folder(path: Path, file: IO[bytes], encoding: str | None) -> Contents:
    from foveal.documents.secrets import has_private_key, without_secrets

    try:
        contents = contents_of(str(path), file, encoding, path.suffix.lower(), in_folder=True)
    except NoTextError:
        return Contents(loss="no text")
    parts = [contents.text] if isinstance(contents.text, str) else contents.text
    if any(map(has_private_key, parts)):
        return Contents(loss="key")
    if (safe := [without_secrets(path, part) for part in parts]) != parts:
        contents.text = safe[0] if isinstance(contents.text, str) else safe
        contents.loss = "passwords"
    return contents


def contents_of(
    label: str,
    file: IO[bytes],
    encoding: str | None,
    suffix: str = "",
    in_folder: bool = False,
    seconds: float | None = None,
) -> Contents:
    # Look before reading it all: a model file given by mistake runs to gigabytes.
    start = file.read(SAMPLE)
    kind = kind_of(start, suffix, in_folder) if start.strip() or len(start) == SAMPLE else "text"
    if in_folder and kind == "Office" and suffix in _ARCHIVE_SUFFIXES:
        raise NoTextError(label)
    if kind == "text" and len(start) == SAMPLE and (encoding is None or in_folder):
        check_is_text(label, start)
    text: str | list[str]
    messages: list[str] = []
    with _whole(label, start, file, MAX_TEXT if kind == "text" else MAX_CONTAINER) as whole:
        # Guessing a long text's encoding can neither be cut short nor let other threads run.
        if kind == "text" and (seconds is None or len(start) < SAMPLE):
            text = decode(label, whole.read(), encoding, messages.append)
        else:
            from foveal.documents.isolation import read_isolated

            text = read_isolated(label, whole, kind, encoding, seconds, messages.append)
    if kind == "text" and suffix in _MARKDOWN_SUFFIXES and isinstance(text, str):
        text = without_pictures(text)
    if not any(part.strip() for part in ([text] if isinstance(text, str) else text)):
        raise NoTextError(f"{label} is empty")
    text = _valid(text) if isinstance(text, str) else [_valid(page) for page in text]
    return Contents(text, kind != "text", messages)


def _valid(text: str) -> str:
    return with_newlines(text).encode(errors="replace").decode()


@contextmanager
def _whole(label: str, start: bytes, file: IO[bytes], limit: int) -> Iterator[IO[bytes]]:
    """Yields the file rewound, or a copy of a pipe, and raises if it is over `limit` bytes.

    `start` holds the bytes that were already read from it.
    """
    info = os.fstat(file.fileno())
    if stat.S_ISREG(info.st_mode) and info.st_size and file.tell() == len(start):
        if info.st_size > limit:
            raise TooLargeError(label, limit)
        file.seek(0)
        yield file
        return
    with tempfile.SpooledTemporaryFile(MAX_TEXT) as copy:  # Of a pipe.
        while start:
            copy.write(start)
            if copy.tell() > limit:
                raise TooLargeError(label, limit)
            start = file.read(SAMPLE)
        copy.seek(0)
        yield copy


@contextmanager
def explained(label: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FovealError(f"{error.filename or label}: no such file") from None
    except OSError as error:
        raise FovealError(f"cannot read {error.filename or label}: {error.strerror}") from None
