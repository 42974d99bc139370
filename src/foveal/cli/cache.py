"""`foveal cache list` and `foveal cache clear`"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Annotated

import typer

from foveal.cli import options
from foveal.cli.console import print_table, printable
from foveal.engine.store.folder import Folder, size_limit
from foveal.errors import FovealError

app = typer.Typer(help="Show or clear the prefix store.", rich_markup_mode=None)


@app.command("list")
def show(as_json: options.Json = False) -> None:
    """Show what is stored for each model."""
    from foveal.engine.store.contents import holdings

    limit = size_limit()
    with _opened() as folder:
        found = holdings(folder)
    total = sum(holding.bytes for holding in found)
    rows = [
        {
            "model": holding.model,
            "weights": holding.weights,
            "threshold": holding.threshold,
            "tokens": holding.tokens,
            "bytes": holding.bytes,
            "last_used": datetime.fromtimestamp(int(holding.last_used)).astimezone().isoformat(),
        }
        for holding in found
    ]
    title = f"{folder.path}: {_megabytes(total)} of {_megabytes(limit)} MB"
    if as_json:
        print(
            json.dumps({"folder": str(folder.path), "bytes": total, "limit": limit, "models": rows})
        )
    elif rows:
        cells = [
            [printable(str(value)) for value in {**row, "bytes": _megabytes(h.bytes)}.values()]
            for row, h in zip(rows, found, strict=True)
        ]
        print_table(title, ["model", "weights", "threshold", "tokens", "MB", "last used"], cells)
    else:
        print(printable(title))


@app.command()
def clear(
    model: Annotated[str | None, typer.Option(help="Only this model's, as listed.")] = None,
    as_json: options.Json = False,
) -> None:
    """Remove everything that is stored, and the chat history."""
    with _opened() as folder:
        stats = folder.stats()
        segments = list(stats)
        if model is None:
            folder.history.unlink(missing_ok=True)
            folder.sweep(0)
        else:
            from foveal.engine.store.contents import holdings

            segments = [s for h in holdings(folder) if h.model == model for s in h.segments]
            if not segments:
                raise FovealError(f"nothing is stored for {model}; see foveal cache list")
        for segment in segments:
            folder.remove(segment)
    freed = sum(stats[segment].st_size for segment in segments if segment in stats)
    print(json.dumps({"freed_bytes": freed}) if as_json else f"Freed {_megabytes(freed)} MB.")


@contextmanager
def _opened() -> Iterator[Folder]:
    folder = Folder()
    try:
        yield folder
    except OSError as error:
        raise FovealError(f"cannot use {folder.path}: {error.strerror}") from error


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f}"
