"""Finding a small model's files: in a folder, in the Hub's cache, or on the Hub."""

import os
from pathlib import Path

from foveal.documents.store import Store
from foveal.errors import FovealError
from foveal.host.digest import digest
from foveal.progress import Step


def fetch(name: str, files: tuple[str, ...], store: Store) -> Path:
    """The folder that holds these files of a model. Only a missing file needs the network."""
    key = digest(["model", name])

    def is_whole(folder: Path) -> bool:
        return all(os.path.isfile(folder / file) for file in files)  # noqa: PTH113 (never raises)

    if os.path.isdir(folder := Path(os.path.expanduser(name))):  # noqa: PTH111, PTH112
        if not is_whole(folder):
            raise FovealError(f"its folder must hold {', '.join(files)}")
        return folder
    if (stored := store.get(key)) and is_whole(folder := Path(os.fsdecode(stored))):
        return folder  # The Hub's client is slow to import.

    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, files[0])
        if not (isinstance(cached, str) and is_whole(folder := Path(cached).parent)):
            with Step(f"Downloading {name}"):
                folder = Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # The Hub's errors share no base.
        raise FovealError("it cannot be downloaded; check the name and the connection") from error
    if not is_whole(folder):
        raise FovealError(f"it lacks one of {', '.join(files)}")
    store.put(key, os.fsencode(folder))
    return folder
