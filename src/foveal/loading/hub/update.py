"""Brings a model that is already in the Hub's cache up to date."""

import warnings

from foveal.loading.gguf.source import GgufSource, explained
from foveal.loading.hub import download
from foveal.loading.source import Source


def update(name: str) -> None:
    """Does nothing for any other model: opening one downloads it, after checking that it fits."""
    gguf = GgufSource.of(name)
    with explained(name):
        try:
            if gguf and gguf.kind == "hub" and gguf.state():
                gguf.download(name)
            elif not gguf and Source.of(name).downloaded_folder():
                download.download_checkpoint(name)
        except download.NotListedError:
            message = f"Hugging Face did not answer for {name}, so it may not be the newest version"
            warnings.warn(message, stacklevel=1)
