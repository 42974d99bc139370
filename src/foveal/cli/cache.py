"""`foveal cache list` and `foveal cache clear`, for all that Foveal can make again."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from foveal.cli import options
from foveal.cli.console import print_table, printable
from foveal.errors import FovealError
from foveal.loading.names import full_name
from foveal.settings import cache_root

app = typer.Typer(
    help="Show or clear stored prefixes, prepared models and the index.", rich_markup_mode=None
)


@app.command("list")
def show(as_json: options.Json = False) -> None:
    """Show what is stored for each model."""
    from foveal.documents.store import Store
    from foveal.engine.store.contents import holdings
    from foveal.engine.store.folder import Folder, size_limit
    from foveal.loading.prepared.folder import PreparedFolder

    limit, store, prepared = size_limit(), Folder(), PreparedFolder()
    with _explained(store.path):
        prefix_rows = [
            {
                "model": holding.model,
                "weights": holding.weights,
                "threshold": holding.threshold,
                "tokens": holding.tokens,
                "bytes": holding.bytes,
                "last_used": _iso_time(holding.last_used),
            }
            for holding in holdings(store)
        ]
    with _explained(prepared.path):
        prepared_rows = [
            {
                "model": entry.origin.name if entry.origin else "(unreadable)",
                "weights": entry.origin.weights if entry.origin else "",
                "bytes": entry.bytes,
                "last_used": _iso_time(entry.last_used),
            }
            for entry in prepared.entries()
        ]
    total, index = _total_bytes(prefix_rows), Store(cache_root())
    indexed = index.usage()
    if as_json:
        listing = {"folder": str(store.path), "bytes": total, "limit": limit, "models": prefix_rows}
        listing["index"] = {
            "folder": str(index.path),
            "documents": indexed.documents,
            "bytes": indexed.bytes,
        }
        print(json.dumps(listing | {"prepared": prepared_rows}))
        return
    _print_rows(f"{store.path}: {_megabytes(total)} of {_megabytes(limit)} MB", prefix_rows)
    size = _megabytes(_total_bytes(prepared_rows))
    _print_rows(f"{prepared.path}: {size} MB of prepared models", prepared_rows)
    print(printable(f"{index.path}: {_megabytes(indexed.bytes)} MB of converted text and passages"))


@app.command()
def clear(
    model: Annotated[
        str | None, typer.Option("--model", "-m", help="Only this model's, as listed.")
    ] = None,
    index: Annotated[bool, typer.Option("--index", help="Only the documents' index.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove the stored prefixes, the prepared models, the index and the chat history."""
    if index and model is not None:
        raise FovealError("the index belongs to no model; give --index or --model")
    model = model and full_name(model)
    is_wanted = None if model is None else model.__eq__
    sizes = [] if index else clear_prefixes(is_wanted) + _clear_prepared(model)
    if model is None:
        sizes.append(_clear_index())
    if model is not None and not sizes:
        raise FovealError(f"nothing is stored for {model}; see foveal cache list")
    freed = sum(sizes)
    print(json.dumps({"freed_bytes": freed}) if as_json else f"Freed {_megabytes(freed)} MB.")


def clear_prefixes(is_wanted: Callable[[str], bool] | None) -> list[int]:
    """Those of the models with these names, or all. Returns the size of each removed segment."""
    from foveal.engine.store.contents import holdings
    from foveal.engine.store.folder import Folder

    store = Folder()
    with _explained(store.path):
        stats = store.stats()
        segments = list(stats)
        if is_wanted is None:
            store.history.unlink(missing_ok=True)
            store.sweep(0)
        else:
            segments = [s for h in holdings(store) if is_wanted(h.model) for s in h.segments]
        for segment in segments:
            store.remove(segment)
    return [stats[segment].st_size for segment in segments if segment in stats]


def _clear_index() -> int:
    """Returns the bytes freed."""
    from foveal.documents.store import Store

    index = Store(cache_root())
    with _explained(index.path):
        size = index.usage().bytes
        index.clear()
    return size


def _clear_prepared(model: str | None) -> list[int]:
    """Returns the size of each prepared model that it removed."""
    from foveal.loading.prepared.folder import PreparedFolder

    prepared = PreparedFolder()
    with _explained(prepared.path):
        if model is None:
            prepared.remove_drafts(idle_seconds=0)
        entries = prepared.entries()
        if model is not None:
            entries = [entry for entry in entries if entry.origin and entry.origin.is_of(model)]
        for entry in entries:
            prepared.remove(entry.path)
    return [entry.bytes for entry in entries]


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FovealError(f"cannot use {folder}: {error.strerror}") from error


def _print_rows(title: str, rows: list[dict[str, Any]]) -> None:
    if not rows:
        print(printable(title))
        return
    columns = [{"bytes": "MB", "last_used": "last used"}.get(key, key) for key in rows[0]]
    shown = [row | {"bytes": _megabytes(row["bytes"])} for row in rows]
    print_table(title, columns, [[printable(str(cell)) for cell in row.values()] for row in shown])


def _total_bytes(rows: list[dict[str, Any]]) -> int:
    return sum(row["bytes"] for row in rows)


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(int(seconds)).astimezone().isoformat()


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"
