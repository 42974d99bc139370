"""The documents of a conversation: where they came from, and which of them the user has dropped."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, TypeAlias, cast

from foveal.documents.document import Document
from foveal.documents.sources import Source, names_of, paths_among, read_documents
from foveal.errors import FovealError
from foveal.session.model import CacheChoice
from foveal.session.settings import Settings
from foveal.settings import cache_root

if TYPE_CHECKING:
    from foveal.retrieval.library import Library

AnySource: TypeAlias = Source | Literal[0]


class Corpus:
    """Reads its sources at once, and never changes.

    dropped: the names of documents to leave out, though a source holds them
    leave_out: tells which files in a folder to skip
    """

    def __init__(
        self,
        sources: Iterable[AnySource],
        settings: Settings,
        cache: CacheChoice,
        dropped: Iterable[str] = (),
        leave_out: Callable[[Path], bool] = lambda path: False,
    ) -> None:
        self._cache = cache_root(None if cache is True else cache) if cache else None
        self._embedder, sources = settings.embedder, tuple(sources)
        pages = settings.pages if sources else None  # They are for documents that may be added.
        exclude = settings.exclude if sources else ()
        self._found = read_documents(
            sources, settings.encoding, leave_out, exclude=exclude, pages=pages, cache=self._cache
        )
        self._names = names_of(paths_among(sources))
        self.sources = tuple(self._lasting(source) for source in sources)
        self._set_dropped(dropped)

    @cached_property
    def library(self) -> "Library":
        from foveal.retrieval.library import Library  # Documents that fit never need one.

        return Library(self.documents, cache=self._cache, embedder=self._embedder)

    def plus(
        self, sources: Sequence[AnySource], settings: Settings, cache: CacheChoice
    ) -> "Corpus":
        """Reads the earlier sources again too, since a new file can change their names."""
        given = {_identity(source): source for source in sources}
        others = [x for x in self.sources if given.pop(_identity(x), None) is None]
        both = [*self.sources, *given.values()]
        return Corpus(both, settings, cache, self._dropped_from(others, both))

    def dropped_names(self) -> set[str]:
        """The names that the dropped documents get when `sources` are read again."""
        return self._dropped_from(self.sources, self.sources)

    def minus(self, names: Sequence[AnySource]) -> "Corpus":
        """Without these sources, or the documents or folders that go by these names."""
        other, dropped = copy.copy(self), set(self._dropped)
        for name in names:
            if sources := [x for x in self.sources if _identity(x) == _identity(name)]:
                dropped |= {document.name for document in self._documents_of(sources[0])}
            elif named := self._named(name):
                dropped |= named
            else:
                label = name.name if isinstance(name, Document) else name
                raise FovealError(f"there is no document named {label}")
        spent = [x for x in self.sources if {d.name for d in self._documents_of(x)} <= dropped]
        gone = {document.name for source in spent for document in self._documents_of(source)}
        other.sources = tuple(source for source in self.sources if source not in spent)
        other._found = [document for document in self._found if document.name not in gone]
        other._set_dropped(dropped - gone)
        return other

    def with_dropped(self, names: Iterable[str]) -> "Corpus":
        other = copy.copy(self)
        other._set_dropped(names)
        return other

    def _set_dropped(self, names: Iterable[str]) -> None:
        self._dropped = frozenset(names)  # Also those that are excluded or missing for now.
        self.documents = tuple(x for x in self._found if x.name not in self._dropped)
        vars(self).pop("library", None)

    def _dropped_from(self, own: Iterable[AnySource], among: Sequence[AnySource]) -> set[str]:
        """What these sources have lost, by its names among those, on which a name depends."""
        names, dropped = names_of(paths_among(among)), set[str]()
        for source in own:
            old = self._name_of(source)
            new = names[Path(source)] if isinstance(source, str | os.PathLike) else old
            dropped |= {new + x[len(old) :] for x in self._dropped if _is_within(x, old)}
        return dropped

    def _named(self, name: AnySource) -> set[str]:
        """The documents of this name, or in this folder. Failing that, those at this path."""
        wanted = name.name if isinstance(name, Document) else Path(str(name)).as_posix()
        names = (document.name for document in self.documents)
        found = {x for x in names if _is_within(x, wanted)}
        if found or not isinstance(name, str | os.PathLike) or not os.path.exists(name):  # noqa: PTH110
            return found
        path, folders = _real(name), (x for x in self.sources if isinstance(x, str | os.PathLike))
        for folder in (x for x in folders if path.is_relative_to(_real(x))):
            inner = PurePosixPath(self._name_of(folder), *path.relative_to(_real(folder)).parts)
            found |= {x.name for x in self.documents if PurePosixPath(x.name).is_relative_to(inner)}
        return found

    def _documents_of(self, source: AnySource) -> list[Document]:
        name = self._name_of(source)
        return [x for x in self._found if _is_within(x.name, name)]

    def _name_of(self, source: AnySource) -> str:
        if isinstance(source, Document):
            return source.name
        return self._names[Path(source)] if isinstance(source, str | os.PathLike) else "stdin"

    def _lasting(self, source: AnySource) -> Source:
        """A pipe cannot be read again, so its text takes its place."""
        if isinstance(source, Document):
            return source
        if not isinstance(source, int) and (Path(source).is_file() or Path(source).is_dir()):
            return source
        return next(iter(self._documents_of(source)), cast(Source, source))


def _is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(f"{outer}/")


def _real(source: str | os.PathLike[str]) -> Path:
    """A link to a file keeps its own name."""
    path = Path(source)
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _identity(source: AnySource) -> object:
    return _real(source) if isinstance(source, str | os.PathLike) else source
