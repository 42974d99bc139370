"""Files, folders and standard input as documents.

What only folders and other formats need is imported on use, so that a text file opens quickly.
"""

import os
import re
import tempfile
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Literal

from foveal.documents.document import Document, Page, check_text
from foveal.documents.exclusion import Exclusion
from foveal.documents.files import contents_of, explained, read_file
from foveal.documents.limits import MAX_TEXT, TooLargeError
from foveal.documents.page_ranges import PageRanges
from foveal.documents.store import Store
from foveal.documents.text import check_encoding, with_newlines
from foveal.errors import FovealError
from foveal.progress import BYTES, Step

STDIN: Literal[0] = 0

Source = str | os.PathLike[str] | Document


def read_documents(
    sources: Iterable[Source | Literal[0]],
    encoding: str | None = None,
    leave_out: Callable[[Path], bool] = lambda path: False,
    *,
    exclude: str | Sequence[str] = (),
    pages: str | Sequence[str] | None = None,
    cache: Path | None = None,
) -> list[Document]:
    """Returns one document for each file, in the order given.

    `encoding` applies to text files with no byte order mark. A file inside a folder is skipped if
    `leave_out` returns True for it. docs/documents.md describes `exclude` and `pages`. `cache` is
    Foveal's folder, where text that was slow to read is kept.
    """
    if encoding is not None:
        check_encoding(encoding)
    sources = list(sources)
    paths = paths_among(sources)
    exclusion, ranges, names = Exclusion(exclude, paths), PageRanges(pages), names_of(paths)

    def read(source: Source | Literal[0], store: Store) -> Iterable[Document]:
        if isinstance(source, Document):
            return [_checked(source)]
        if source == STDIN:
            with explained("standard input"), open(STDIN, "rb", closefd=False) as file:
                return [contents_of("standard input", file, encoding).document("stdin")]
        if not os.fspath(source):
            raise FovealError("a document's path is empty")
        path = Path(source)
        if os.path.isdir(path):  # noqa: PTH112 (never raises)
            return _folder(path, names[path], encoding, leave_out, exclusion, store)
        if exclusion.has_file(path):
            return []
        return [read_file(path, encoding, store).document(names[path])]

    documents, size = [], 0
    with Store(cache) as store, closing(_reporting(sources)) as each:
        for source in each:
            for document in read(source, store):
                if (size := size + len(document.text)) > MAX_TEXT:
                    raise TooLargeError("the input")
                documents.append(document)
    if sources and not documents:
        raise FovealError("every file is excluded")
    exclusion.warn_unused()
    return ranges.apply(documents)


def read_bytes(name: str, data: bytes, seconds: float) -> Document:
    """Returns the document in a file's contents, converted within so many seconds.

    `name` labels it and gives its suffix. It is never opened.
    """
    with explained(name), tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        suffix = Path(name).suffix.lower()
        return contents_of(name, file, None, suffix, seconds=seconds).document(name)


def paths_among(sources: Iterable[Source | Literal[0]]) -> list[Path]:
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def names_of(paths: Sequence[Path]) -> dict[Path, str]:
    """Names each path by its last part, plus as many parent folders as make the name unique."""
    parts = {}
    for path in paths:
        with explained(str(path)):
            whole = os.path.isdir(path)  # noqa: PTH112 (never raises)
            real = Path(os.path.realpath(path if whole else path.parent))
        drive = (real.drive.replace("\\", "/"),) if real.drive else ()
        parts[path] = drive + (real if whole else real / path.name).parts[1:]
    owners = defaultdict[tuple[str, ...], set[tuple[str, ...]]](set)
    for own in parts.values():
        for start in range(len(own)):
            owners[own[start:]].add(own)
    names = {}
    for path, own in parts.items():
        endings = (own[start:] for start in reversed(range(len(own))))
        names[path] = "/".join(next((end for end in endings if len(owners[end]) == 1), own))
    return names


def _reporting(sources: list[Source | Literal[0]]) -> Generator[Source | Literal[0], None, None]:
    """Makes one step of several files, as a shell's wildcard gives them. A folder has its own."""
    files = [path for path in paths_among(sources) if os.path.isfile(path)]  # noqa: PTH113
    if len(files) < max(len(sources), 2):
        yield from sources
        return
    sizes = list(map(_size, files))
    with Step(f"Reading {len(files)} files", sum(sizes), BYTES) as step:
        for source, size in zip(sources, sizes, strict=True):
            yield source
            step.advance(size)


def _checked(document: Document) -> Document:
    check_text("a document's name", document.name)
    check_text(f"the text of {document.name}", document.text)
    if "\r" not in (text := document.text):
        return document
    joints = [match.start() for match in re.finditer("\r\n", text)]

    def moved(offset: int) -> int:
        return offset - bisect_left(joints, offset)

    pages = tuple(Page(x.number, moved(x.start), moved(x.stop)) for x in document.pages)
    return replace(document, text=with_newlines(text), pages=pages)


def _folder(
    folder: Path,
    name: str,
    encoding: str | None,
    leave_out: Callable[[Path], bool],
    exclusion: Exclusion,
    store: Store,
) -> Iterator[Document]:
    """Yields a document for each file that holds text, without its keys and passwords."""
    from foveal.documents.folders import files_in, warn_skipped

    count, losses = 0, defaultdict[str | None, list[Path]](list)
    with explained(str(folder)), Step(f"Reading {name}", unit=BYTES) as step:
        listed = files_in(folder, exclusion.within(folder))
        sizes = {path: _size(folder / path) for path in listed if not leave_out(folder / path)}
        step.update(0, sum(sizes.values()))
        for path, size in sizes.items():
            try:
                contents = read_file(folder / path, encoding, store, in_folder=True)
            except TooLargeError:
                raise
            except FovealError as error:
                warnings.warn(f"skipped a file: {error}", stacklevel=1)
                continue
            finally:
                step.advance(size)
            if size > 2:  # More than a line end.
                losses[contents.loss].append(path)
            if contents.text:
                count += 1
                yield contents.document((name / path).as_posix())
    warn_skipped("private keys", folder, losses["key"])
    warn_skipped("the passwords and tokens of files", folder, losses["passwords"])
    if not count and folder in exclusion.thinned:
        warnings.warn(f"skipped {folder}, whose text is all excluded", stacklevel=1)
    elif not count:
        raise FovealError(f"{folder} holds no text, other than in hidden, ignored or secret files")
    warn_skipped("what is not text", folder, losses["no text"])


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # Reading it will say why.
        return 0
