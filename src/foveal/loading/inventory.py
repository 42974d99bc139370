"""The models on this machine: where their files are, whose they are, and what is prepared."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from foveal.errors import FovealError
from foveal.loading.gguf import ollama
from foveal.loading.gguf.names import choose_file
from foveal.loading.gguf.source import GgufSource
from foveal.loading.hub.cached import Download, downloads
from foveal.loading.names import short_name
from foveal.loading.prepared.folder import Entry, PreparedFolder
from foveal.loading.source import Source

# "foveal" and "shared" are both in the Hub's cache. Foveal can prove that it downloaded the first.
Owner = Literal["foveal", "shared", "ollama", "local"]


@dataclass
class Installed:
    name: str  # One that opens it.
    owner: Owner | None  # None if only what was prepared from it is left.
    bytes: int  # Of its own files.
    download: Download | None = None
    prepared: list[Entry] = field(default_factory=list)

    @property
    def is_language_model(self) -> bool:
        """The Hub's cache also holds other programs' models of other kinds."""
        if self.download is None or self.prepared or self.owner == "foveal":
            return True
        return self.download.is_language_model or short_name(self.name) is not None


class Inventory:
    def __init__(self) -> None:
        self._downloads = list(downloads())
        self.models = [
            Installed(x.name, "foveal" if x.is_ours else "shared", x.bytes, x)
            for x in self._downloads
        ]
        self._by_place: dict[object, Installed] = {x.name: x for x in self.models}
        for name, manifest in ollama.manifests().items():
            with suppress(FovealError, OSError):  # Such as a model that runs in Ollama's cloud.
                size = ollama.blob_path(manifest).stat().st_size
                self._add(manifest, Installed(name, "ollama", size))
        for entry in PreparedFolder().entries():
            if entry.origin is not None:
                source = entry.origin.source()
                if (place := self._place_of(source)) not in self._by_place:
                    self._add(place, _elsewhere(entry.origin.name, source))
                self._by_place[place].prepared.append(entry)

    def find(self, name: str) -> Installed | None:
        """By any name that opens it, or that is listed."""
        found = self._by_place.get(self._place_of(GgufSource.of(name) or Source.of(name)))
        return found or next((model for model in self.models if model.name == name), None)

    def _add(self, place: object, model: Installed) -> None:
        self._by_place[place] = model
        self.models.append(model)

    def _place_of(self, source: Source | GgufSource) -> object:
        """The same for all names of one model: its download's name, or else its path."""
        root = os.path.realpath(source.root)
        found = {x.gguf: x.name for x in self._downloads if str(x.repository.repo_path) == root}
        if isinstance(source, Source):
            return found.get(None, source.root)
        if source.kind != "hub":
            return source.root
        try:
            return found[choose_file(filter(None, found), source.tag)]
        except FovealError:
            return source


def _elsewhere(name: str, source: Source | GgufSource) -> Installed:
    """A prepared model's source that is in neither store, or is gone."""
    state = source.state() or {"files": {}}
    if not (size := sum(stamp[0] for stamp in state["files"].values() if stamp)):
        return Installed(name, None, 0)
    path = source.paths()[0] if isinstance(source, GgufSource) else state["folder"]
    return Installed(str(path), "local", size)
