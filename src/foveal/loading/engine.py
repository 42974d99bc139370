"""Puts an engine together from a model and the user's settings."""

import os

from foveal.engine.engine import Engine
from foveal.engine.store.folder import Folder, size_limit
from foveal.engine.store.prefixes import PrefixStore
from foveal.loading.opened import OpenedModel
from foveal.loading.prompt_room import prompt_check


def start_engine(
    opened: OpenedModel,
    threshold: float,
    cache: bool | str | os.PathLike[str],
    *,
    memory: int | None = None,
    cache_memory: int | None = None,
    modules: bool = False,
) -> Engine:
    """Loads the weights.

    cache: whether to use the prefix store, or the folder to keep it in
    memory: a budget for one cache, beyond which its exact rows stay in files
    cache_memory: a limit for all caches together
    modules: whether the caller needs a `TransformersModel`, to look inside its modules
    """
    folder = Folder(None if cache is True else cache) if cache else None
    limit = size_limit() if folder else 0  # A mistake here need not wait for the weights.
    root = folder.root if folder else None
    model, settings = opened.load(threshold, memory, root, modules=modules)
    store = PrefixStore(folder, limit, model) if folder else None
    check = prompt_check(model, has_budget=memory is not None)
    return Engine(
        model, opened.tokenizer, settings, opened.context_length, store, cache_memory, check
    )
